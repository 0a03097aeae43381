#include "claim.h"

#include "cap.h"
#include "delays.h"
#include "doorman.h"
#include "lanes.h"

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

static bool higher_has_been_active(const struct aq_gate *gate, int64_t now) {
    const struct aq_snapshot *snapshot = &gate->snapshot;
    for (const struct aq_claim *other = snapshot->claims; other < snapshot->claims + snapshot->count; other++)
        if (other->priority > gate->gpu->priority && now - other->active_at < AQ_SECOND) return true;
    return false;
}

/* Reads the neighbours' claims into the gate's snapshot, and returns our own. */
static struct aq_claim look_around(struct aq_gate *gate, int64_t now) {
    struct aq_record *record = gate->gpu->file.record;
    aq_snapshot_neighbours(&gate->neighbours, gate->gpu->priority, now, &gate->snapshot);
    /* Among equals the weights give each its percent. */
    if (!record->tail.floor_served_until || !higher_has_been_active(gate, now)) record->tail.floor_served_until = now;
    struct aq_claim self = aq_own_claim(gate->gpu, gate->id, &gate->snapshot, now);
    if (gate->snapshot.fellows.party) {
        record->tail.floor_served_until = aq_min(self.served_until, now);
        if (self.has_virtual_time) record->head.virtual_time = aq_seal(self.virtual_time);
    }
    self.brief = aq_is_brief(&gate->pace) && !gate->crowded;
    gate->among_brief = gate->has_equal && aq_all_are_brief(&self, gate->snapshot.claims, gate->snapshot.count, now);
    self.light = gate->pace.light && !gate->among_brief && !gate->crowded;
    return self;
}

static void serve_floor(struct aq_gate *gate, int percent, int64_t held, int64_t idle, int64_t now) {
    _Atomic int64_t *served_until = &gate->gpu->file.record->tail.floor_served_until;
    int64_t seen = *served_until;
    while (!atomic_compare_exchange_weak(served_until, &seen, aq_after_serving(seen, percent, held, idle, now)))
        continue;
}

/* Notes who shares the GPU with us in the driver's time slices. Returns how many fill theirs, us included. */
static int count_sharers(struct aq_gate *gate, const struct aq_claim *self, int64_t now) {
    const struct aq_snapshot *snapshot = &gate->snapshot;
    int all = 1, heavy = 1;
    for (const struct aq_claim *other = snapshot->claims; other < snapshot->claims + snapshot->count; other++) {
        bool beside = other->leases[AQ_OVERRUNNING] || (other->leases[AQ_RUNNING] && other->priority == self->priority);
        /* An equal that has stopped for our floor takes no slices. */
        if (other->parked && !other->leases[AQ_OVERRUNNING] && aq_is_on_floor(self)) continue;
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
    int64_t held = aq_clamp(now - aq_max(atomic_exchange(&record->charged_until, now), self.charged_until), 0, AQ_LEASE);
    held /= count_sharers(gate, &self, now);
    int64_t finished = gate->work_finished;
    gate->work_finished = 0;
    /* Work that has not reached a shut door shares the GPU with whoever shut it. */
    if (aq_door_is_shut(&gate->door)) held = aq_door_stops_work(&gate->door) ? 0 : held / 2;
    serve_floor(gate, self.percent, held, 0, now);
    gate->on_floor = aq_is_on_floor(&self);
    gate->gaps.against_lower = gate->has_lower && !gate->on_floor && !gate->among_brief;
    if (!self.has_virtual_time || self.light || gate->on_floor) return;
    /* The driver gives each a whole step in its turn, however long that is. */
    if (self.brief && (gate->among_brief || now - gate->shared_at < AQ_LEASE)) held = aq_min(finished, AQ_LEASE);
    self.virtual_time = aq_after_holding(&self, gate->snapshot.claims, gate->snapshot.count, aq_price_of_turn(&gate->lot, held));
    record->head.virtual_time = aq_seal(self.virtual_time);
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

static void hold_to_fair_part(struct aq_gate *gate, const struct aq_claim *self, int64_t now) {
    struct aq_record *record = gate->gpu->file.record;
    gate->fair = self->light ? aq_fair_part_of(self, gate->snapshot.claims, gate->snapshot.count) : (struct aq_fair_part){0};
    int cap = aq_cap_in_force(gate);
    int64_t switches = aq_cost_of_switches(gate->fair, cap, gate->pace.launching_unpaid);
    gate->pace.launching_unpaid = 0;
    if (!switches) return;
    /* Those who take turns earn nothing by being idle either. */
    aq_drop_credit(record, now - AQ_LIGHT_CREDIT);
    aq_pay(record, cap, switches, now, now);
}

enum aq_answer aq_take_turn(struct aq_gate *gate, int64_t now, struct aq_watch *watch, int64_t *patience) {
    struct aq_record *record = gate->gpu->file.record;
    const struct aq_snapshot *snapshot = &gate->snapshot;
    aq_judge_pace(&gate->pace);
    struct aq_claim self = look_around(gate, now);
    record->head.light = self.light;
    if (aq_has_cause_to_check(&self, snapshot->claims, snapshot->count)) aq_begin_check(&gate->pace, now);
    self.checking = self.brief && aq_is_checking(&gate->pace, now);
    record->tail.brief = self.brief;
    record->tail.checking = self.checking;
    hold_to_fair_part(gate, &self, now);
    bool on_gpu = self.leases[AQ_RUNNING] || self.leases[AQ_OVERRUNNING];
    bool waking = !aq_contends(&self) && !on_gpu;
    if (waking) serve_floor(gate, self.percent, 0, now - self.active_at, now);
    if (waking || self.light || !self.has_virtual_time) {
        self.virtual_time = aq_on_waking(&self, snapshot->claims, snapshot->count, now);
        record->head.virtual_time = aq_seal(self.virtual_time);
    }

    int blocker = aq_whom_to_wait_for(&self, snapshot->claims, snapshot->count);
    if (blocker >= 0) {
        if (self.checking && snapshot->claims[blocker].checking) gate->pace.check.until = now + AQ_LONGEST_CHECK;
        *watch = snapshot->watches[blocker];
        *patience = aq_min(aq_patience_with(&self, &snapshot->claims[blocker], now), AQ_LEASE / 3);
        aq_readmit_all(gate);
        return snapshot->claims[blocker].priority == self.priority ? AQ_BEHIND_EQUAL : AQ_BEHIND_OTHER;
    }

    gate->admitted_at = now;
    count_sharers(gate, &self, now);
    if (!gate->has_keeper) return AQ_GO; /* nobody could give the turn back, so we do not take it */
    if (!gate->running) pthread_cond_signal(&gate->keeper_needed);
    start_running(gate, on_gpu, now);
    return AQ_GO;
}

/* A host that launched only during its turns would have to keep up with the GPU, which a slow one cannot. */
bool aq_queue_ahead(struct aq_lane *lane, int64_t now) {
    struct aq_gate *gate = lane->gate;
    struct aq_timer *timer = lane->timer;
    if (lane->open && !aq_is_ahead(lane)) aq_close_segment(lane); /* another thread may have opened one */
    bool began = gate->ahead;
    aq_note_forced_turn(gate, now);
    if (began != gate->ahead || !gate->has_keeper || !aq_door_prepare(&gate->door, &timer->door, timer->context)) return false;

    uint32_t turn = gate->door.turn_wanted + !gate->ahead;
    if (lane->turn != turn) {
        if (!began) {
            gate->door.keeper_due_at = aq_max(gate->door.keeper_due_at, aq_now() + AQ_KEEPER_NAP);
            gate->door.turn_wanted = turn;
            gate->ahead = true;
            gate->waiters++;
            aq_publish_claim(gate, now, !gate->running && gate->has_lower);
            pthread_cond_signal(&gate->keeper_needed);
        }
        lane->turn = turn;
        struct aq_segment *delay = aq_begin_delay(lane);
        bool placed = AQ_ENQUEUE(lane, aq_door_place_turn(&timer->door, lane->stream, turn));
        aq_end_delay(lane, delay);
        if (!placed) {
            lane->turn = turn - 1;
            return false;
        }
    }
    gate->admitted_at = now;
    return true;
}

bool aq_neighbours_want_gpu(struct aq_gate *gate, int64_t now) {
    const struct aq_snapshot *snapshot = &gate->snapshot;
    aq_snapshot_neighbours(&gate->neighbours, AQ_PRIORITY_LOW, now, &gate->snapshot);
    for (const struct aq_claim *other = snapshot->claims; other < snapshot->claims + snapshot->count; other++)
        if (other->priority <= gate->gpu->priority && now - other->active_at < AQ_LEASE) return true;
    return false;
}
