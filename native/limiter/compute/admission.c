/* Queued work may depend on the very launch that we hold back, so no wait for it is without a bound. */
#include "admission.h"

#include <stdlib.h>

#include "cap.h"
#include "claim.h"
#include "delays.h"
#include "keeper.h"
#include "lanes.h"
#include "timing.h"

#define SHORTEST_POLL (50 * AQ_US)
#define LONGEST_POLL (2 * AQ_MS)
#define LONGEST_PATIENCE (2 * AQ_SECOND)

static int64_t queue_limit(const struct aq_lane *lane, int64_t debt) {
    const struct aq_gate *gate = lane->gate;
    int cap = aq_cap_in_force(gate);
    if (gate->has_higher && lane->timer->door.unavailable) return AQ_QUEUE_WITHOUT_DOOR;
    int64_t limit = gate->has_equal ? AQ_QUEUE_TAKING_TURNS : AQ_QUEUE_ALONE;
    if (!cap) return limit;
    /* Whatever is queued when the credit runs out becomes the next pause. */
    int64_t credit = -debt * cap / 100;
    limit = aq_min(limit, AQ_CAP_PERIOD * cap / 100);
    return gate->has_neighbours ? limit : aq_max(limit, credit);
}

/* The segment that is running does not count, so a launch never waits for just one kernel unless it is
 * long itself. */
static bool is_crowded(const struct aq_lane *lane, int64_t cost, int64_t limit) {
    if (!lane->oldest) return false;
    if (lane->queued_own_commands >= AQ_QUEUE_OWN_COMMANDS) return true;
    if (lane->queued_launches >= AQ_QUEUE_LAUNCHES || (cost < 0 && lane->queued_unknown >= 2)) return true;
    return lane->queued_work - lane->oldest->predicted + aq_max(cost, 0) > limit;
}

/* Reading finished events takes about as long as a launch, which a server that is bound by its host cannot spare.
 * The keeper does it within a millisecond, and that will do unless this launch may have to wait. */
static bool leaves_harvest_to_keeper(const struct aq_lane *lane, int64_t cost) {
    const struct aq_gate *gate = lane->gate;
    return gate->running && gate->has_lower && !aq_cap_in_force(gate) && aq_now() >= gate->bus_busy_until &&
           !is_crowded(lane, cost, queue_limit(lane, 0));
}

/* How long to wait for room; 0 to go on. Each time that patience runs out, more launches slip through. */
static int64_t wait_for_room(struct aq_lane *lane, int64_t cost, int64_t limit, int64_t since, int64_t now) {
    if (!is_crowded(lane, cost, limit)) return 0;
    if (lane->overdraft > 0) {
        lane->overdraft--;
        return 0;
    }
    int64_t patience = AQ_QUEUE_PATIENCE + (cost > limit ? aq_min(lane->oldest->predicted, LONGEST_PATIENCE) : 0);
    if (now - aq_max(since, lane->progress_at) > patience) {
        lane->overdraft = lane->patience_spent * lane->patience_spent / 4;
        lane->patience_spent++;
        return 0;
    }
    int64_t due = lane->progress_at + lane->oldest->predicted - now;
    /* Never sleeps through much of a prediction: if that is too high, the GPU stands idle meanwhile. */
    return aq_clamp(due > 0 ? due / 4 : -due / 8, SHORTEST_POLL, LONGEST_POLL);
}

/* After a short pause a light tenant would still cut into every time slice. The length is random, because even
 * pauses fall into step with the turns, and then always favour the same neighbour. */
static int64_t lengthen_pause(const struct aq_gate *gate, int64_t due, int64_t arrived) {
    if (!gate->fair.among_turns) return due;
    /* Once for a launch, or another of the tenant's processes would always be first to spend what it has earned. */
    if (gate->paused_until > arrived) return aq_max(due, gate->paused_until);
    return due + AQ_LIGHT_PAUSE + (int64_t)(aq_mix((uint64_t)due) % (2 * AQ_LIGHT_PAUSE));
}

static int64_t wait_for_cap(struct aq_gate *gate, int64_t debt, int64_t cost, int64_t arrived, int64_t now) {
    if (debt > 0) gate->paused_until = aq_end_of_pause(&gate->beats, lengthen_pause(gate, now + debt, arrived), now);
    gate->beats.has_paused |= debt > SHORTEST_POLL;
    int64_t until = aq_cap_in_force(gate) ? gate->paused_until : now;
    if (cost >= 0 && cost < AQ_SEGMENT_WORK)
        until = aq_min(until, aq_end_of_pause(&gate->beats, arrived + AQ_LONGEST_QUICK_PAUSE, arrived));
    return aq_clamp(until - now, 0, AQ_LEASE);
}

/* Work that stands behind a long copy would hold the turn and leave the GPU idle. */
static int64_t wait_for_bus(struct aq_lane *lane, int64_t arrived, int64_t now) {
    struct aq_gate *gate = lane->gate;
    if (now >= aq_min(gate->bus_busy_until, arrived + AQ_QUEUE_PATIENCE) || (lane->oldest && !lane->behind_bus)) return 0;
    if (!gate->has_neighbours || gate->ahead || !aq_neighbours_want_gpu(gate, now)) return 0;
    bool waits = AQ_ENQUEUE(lane, aq_cuda.cuStreamQuery(lane->stream)) == CUDA_ERROR_NOT_READY;
    return waits ? aq_clamp((now - arrived) / 32, SHORTEST_POLL, LONGEST_POLL) : 0;
}

/* True if the work may go, now or behind a wait for our next turn. Otherwise as aq_take_turn. */
static bool ask_for_turn(struct aq_lane *lane, bool at_door, int64_t now, struct aq_watch *watch, int64_t *patience) {
    struct aq_gate *gate = lane->gate;
    /* The keeper also watches the segments that have no time stamps. */
    bool needs_keeper = gate->has_neighbours || aq_polls(lane, now);
    /* Work that queues behind a stalled kernel could not use a turn, and may be what frees it. */
    bool needs_turn = needs_keeper && (at_door || !(lane->oldest && gate->overrunning && aq_is_stalled(lane, now)));
    if (gate->ahead ? aq_queue_ahead(lane, now) : !needs_turn) return true;
    aq_start_keeper(gate);
    enum aq_answer answer = aq_take_turn(gate, now, watch, patience);
    return answer == AQ_GO || (answer == AQ_BEHIND_EQUAL && aq_queue_ahead(lane, now));
}

static void set_waiting(struct aq_gate *gate, bool *waiting, bool wanted, int64_t now) {
    bool changed = *waiting != wanted;
    gate->waiters += wanted - *waiting;
    *waiting = wanted;
    /* Whoever was waiting behind us must hear if we leave the queue without taking the turn. */
    if (wanted || changed) aq_publish_claim(gate, now, changed && !gate->running && (!wanted || gate->has_lower));
}

bool aq_wait_for_admission(struct aq_lane *lane, int64_t cost) {
    struct aq_gate *gate = lane->gate;
    struct aq_record *record = gate->gpu->file.record;
    const struct aq_timer *timer = lane->timer;
    CUstream stream = lane->stream;
    int64_t arrived = aq_now(), now = arrived, shut_before = aq_door_time_shut(&gate->door, arrived);
    bool waiting = false, has_room = false, usable = true;
    struct aq_segment *delay = NULL;
    for (;;) {
        if (!leaves_harvest_to_keeper(lane, cost)) aq_harvest(gate);
        now = aq_now();
        int cap = aq_cap_in_force(gate);
        int64_t debt = cap ? aq_debt(record, cap, now) : 0;
        /* Work that stands at the door is not stuck, so that time does not wear our patience. */
        bool at_door = aq_door_is_shut(&gate->door), held = aq_is_all_ahead(lane);
        int64_t since = held ? now : arrived + aq_door_time_shut(&gate->door, now) - shut_before;
        int64_t pause = gate->halted ? AQ_LEASE : wait_for_cap(gate, debt, cost, arrived, now), nap = pause;
        if (!nap && !has_room) has_room = !(nap = wait_for_room(lane, cost, queue_limit(lane, debt), since, now));
        if ((at_door || held) && !has_room && !pause) nap = aq_max(nap, aq_min((now - arrived) / 8, LONGEST_POLL));
        struct aq_watch watch = {0};
        if (!nap) nap = wait_for_bus(lane, arrived, now);
        if (!nap && ask_for_turn(lane, at_door, now, &watch, &nap)) break;

        set_waiting(gate, &waiting, watch.word, now);
        gate->pausers += pause > 0;
        if (!delay && (pause || watch.word)) delay = aq_begin_delay(lane);
        pthread_mutex_unlock(&gate->lock);
        aq_wait_for_change(&watch, watch.word != NULL, nap);
        if (pause || watch.word || at_door) record->time_at_gate += aq_now() - now;
        pthread_mutex_lock(&gate->lock);
        gate->pausers -= pause > 0;
        aq_await_lane(lane, INT64_MAX);
        if (!(usable = lane->timer == timer && lane->stream == stream && !gate->stopped)) break;
        lane->launched_at = aq_max(lane->launched_at, gate->launched_at - AQ_SECOND / 2); /* keeps the lane ours */
    }
    set_waiting(gate, &waiting, false, now);
    record->launched_at = now;
    if (usable)
        aq_end_delay(lane, delay);
    else
        free(delay); /* its events have ended with their context */
    return usable;
}
