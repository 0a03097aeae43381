/* The tenant's claim on the GPU: publishing it, paying for it, and taking the turn or queueing for it. */
#include "state.h"

/* The tenant's lease is the latest of its processes'. Two that write at once mend it at the next renewal. */
static void merge_lease(struct aq_record *record, enum aq_lease lease, int64_t now) {
    int64_t latest = 0;
    for (size_t index = 0; index < aq_slots_used(record); index++) {
        int64_t until = atomic_load_explicit(&record->slots[index].leases[lease], memory_order_relaxed);
        if (until <= now + 2 * AQ_LEASE) latest = aq_max(latest, until);
    }
    record->head.leases[lease] = latest;
}

void aq_publish_claim(struct aq_gate *gate, int64_t now, bool announce) {
    struct aq_record *record = gate->gpu->file.record;
    struct aq_slot *slot = gate->gpu->file.slot;
    bool holds[AQ_LEASES] = {
        [AQ_RUNNING] = gate->running, [AQ_WAITING] = gate->waiters, [AQ_OVERRUNNING] = gate->overrunning};
    for (enum aq_lease lease = 0; lease < AQ_LEASES; lease++) {
        slot->leases[lease] = holds[lease] ? now + AQ_LEASE : 0;
        merge_lease(record, lease, now);
    }
    record->head.active_at = now;
    if (announce) aq_announce_change(&record->head.changes);
}

/* The tenant's own claim, with the share taken from the grant and not from the record. */
static struct aq_claim look_around(struct aq_gate *gate, int64_t now) {
    struct aq_claim self;
    aq_read_claim(&gate->gpu->file.record->head, gate->id, now, &self);
    self.percent = gate->gpu->percent;
    self.priority = gate->gpu->priority;
    self.light = gate->pace.light;
    aq_snapshot_neighbours(&gate->neighbours, self.priority, now, &gate->snapshot);
    return self;
}

/* Notes who shares the GPU with us in the driver's time slices. Returns how many fill theirs, us included. */
static int count_sharers(struct aq_gate *gate, const struct aq_claim *self, int64_t now) {
    const struct aq_snapshot *snapshot = &gate->snapshot;
    int all = 1, heavy = 1;
    for (const struct aq_claim *other = snapshot->claims; other < snapshot->claims + snapshot->count; other++) {
        bool beside = other->leases[AQ_OVERRUNNING] || (other->leases[AQ_RUNNING] && other->priority == self->priority);
        all += beside;
        heavy += beside && !other->light;
    }
    if (all > 1) {
        gate->sharers = all;
        gate->shared_at = now;
    }
    return heavy;
}

/* Holding the turn is charged, used well or not, because it keeps the others off the GPU either way. */
void aq_charge_holding(struct aq_gate *gate, int64_t now) {
    struct aq_claim self = look_around(gate, now);
    struct aq_record *record = gate->gpu->file.record;
    int64_t held = aq_clamp(now - atomic_exchange(&record->charged_until, now), 0, AQ_LEASE);
    held /= count_sharers(gate, &self, now);
    if (!self.has_virtual_time || self.light) return;
    self.virtual_time = aq_after_holding(&self, gate->snapshot.claims, gate->snapshot.count, held);
    record->head.virtual_time = aq_seal(self.virtual_time);
}

static void judge_pace(struct aq_gate *gate) {
    int64_t work = gate->pace.work, launching = gate->pace.launching;
    /* Being in the wrong class is costly either way, so a plain case is decided early. */
    bool plain = gate->pace.light ? work > 2 * launching : launching > 4 * work;
    if (aq_max(work, launching) < (plain ? AQ_PACE_WINDOW / 5 : AQ_PACE_WINDOW)) return;
    gate->pace.light = 100 * work < launching * (gate->pace.light ? AQ_HEAVY_ABOVE_PERCENT : AQ_LIGHT_BELOW_PERCENT);
    gate->pace.work = gate->pace.launching = 0;
}

void aq_readmit_all(struct aq_gate *gate) {
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) lane->admitted = false;
}

static void stop_waiting(struct aq_gate *gate) {
    gate->waiters -= gate->ahead;
    gate->ahead = false;
}

void aq_give_up_turn(struct aq_gate *gate, int64_t now) {
    bool was_awaited = gate->running || gate->ahead;
    gate->running = gate->overrunning = false;
    stop_waiting(gate);
    aq_readmit_all(gate);
    aq_publish_claim(gate, now, was_awaited);
}

static bool lower_work_is_moving(struct aq_gate *gate, int64_t now) {
    const struct aq_snapshot *snapshot = &gate->snapshot;
    aq_snapshot_neighbours(&gate->neighbours, AQ_PRIORITY_LOW, now, &gate->snapshot);
    for (const struct aq_claim *other = snapshot->claims; other < snapshot->claims + snapshot->count; other++)
        if (other->priority < gate->gpu->priority && other->leases[AQ_RUNNING] && !other->parked) return true;
    return false;
}

/* Spins, because waking from a sleep would take as long as the wait. The GPU is busy meanwhile anyway. */
static void let_lower_work_park(struct aq_gate *gate, int64_t since) {
    for (int64_t now = since; now < since + AQ_PARKING_TIME && lower_work_is_moving(gate, now);) now = aq_now();
}

static void start_running(struct aq_gate *gate, bool on_gpu, int64_t now) {
    bool was_ahead = gate->ahead;
    if (gate->running && !was_ahead) return;
    if (!on_gpu) gate->gpu->file.record->charged_until = now;
    gate->running = true;
    stop_waiting(gate);
    /* Equals who wait will look again when we finish. Lower priorities must hear at once. */
    aq_publish_claim(gate, now, gate->has_lower);
    if (gate->has_lower && !on_gpu) let_lower_work_park(gate, now);
    if (!was_ahead) return;
    aq_restart_clocks(gate, now);
    aq_door_begin_turn(&gate->door);
}

/* Work that the doorman has let through is on the GPU, and is paid for like any other. */
void aq_note_forced_turn(struct aq_gate *gate, int64_t now) {
    if (!gate->ahead || aq_door_awaits_turn(&gate->door)) return;
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next)
        if (lane->turn == gate->door.turn_wanted) lane->progress_at = now;
    start_running(gate, gate->running || gate->overrunning, now);
}

bool aq_take_turn(struct aq_gate *gate, int64_t now, struct aq_watch *watch, int64_t *patience) {
    struct aq_record *record = gate->gpu->file.record;
    const struct aq_snapshot *snapshot = &gate->snapshot;
    judge_pace(gate);
    struct aq_claim self = look_around(gate, now);
    record->head.light = self.light;
    gate->fair_cap = self.light ? aq_fair_percent(&self, snapshot->claims, snapshot->count) : 0;
    bool on_gpu = self.leases[AQ_RUNNING] || self.leases[AQ_OVERRUNNING];
    bool waking = !aq_contends(&self) && !on_gpu;
    if (waking || self.light || !self.has_virtual_time) {
        self.virtual_time = aq_on_waking(&self, snapshot->claims, snapshot->count, now);
        record->head.virtual_time = aq_seal(self.virtual_time);
    }

    int blocker = aq_whom_to_wait_for(&self, snapshot->claims, snapshot->count);
    if (blocker >= 0) {
        const int64_t *leases = snapshot->claims[blocker].leases;
        *watch = snapshot->watches[blocker];
        *patience = aq_min(aq_max(leases[AQ_RUNNING], leases[AQ_WAITING]) - now + 1, AQ_LEASE / 3);
        gate->behind_equal = snapshot->claims[blocker].priority == self.priority;
        aq_readmit_all(gate);
        return false;
    }

    gate->admitted_at = now;
    count_sharers(gate, &self, now);
    if (!aq_start_keeper(gate)) return true; /* nobody could give the turn back, so we do not take it */
    if (!gate->running) pthread_cond_signal(&gate->keeper_needed);
    start_running(gate, on_gpu, now);
    return true;
}

/* A host that launched only during its turns would have to keep up with the GPU, which a slow one cannot. */
bool aq_queue_ahead(struct aq_lane *lane, int64_t now) {
    struct aq_gate *gate = lane->gate;
    struct aq_timer *timer = lane->timer;
    bool began = gate->ahead;
    aq_note_forced_turn(gate, now);
    if (began != gate->ahead || !aq_start_keeper(gate) || !aq_door_prepare(gate, &timer->door, timer->context)) return false;

    uint32_t turn = gate->door.turn_wanted + !gate->ahead;
    if (lane->turn != turn) {
        aq_close_segment(lane); /* another thread may have opened one */
        if (!began) {
            gate->door.keeper_due_at = aq_max(gate->door.keeper_due_at, aq_now() + AQ_KEEPER_NAP);
            gate->door.turn_wanted = turn;
            gate->ahead = true;
            gate->waiters++;
            aq_publish_claim(gate, now, !gate->running && gate->has_lower);
            pthread_cond_signal(&gate->keeper_needed);
        }
        if (!aq_door_place_turn(&timer->door, lane->stream, turn)) return false;
        lane->turn = turn;
    }
    gate->admitted_at = now;
    return true;
}
