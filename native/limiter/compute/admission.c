/* Queued work may depend on the very launch that we hold back, so no wait for it is without a bound. */
#include "admission.h"

#include "cap.h"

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

static int64_t wait_for_cap(int64_t debt, int64_t cost, int64_t waited) {
    if (debt <= 0) return 0;
    if (cost < 0 || cost >= AQ_SEGMENT_WORK) return aq_min(debt, AQ_LEASE);
    return aq_clamp(AQ_LONGEST_QUICK_PAUSE - waited, 0, aq_min(debt, AQ_LEASE));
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
    for (;;) {
        aq_harvest(gate);
        now = aq_now();
        int cap = aq_cap_in_force(gate);
        int64_t debt = cap ? aq_debt(record, cap, now) : 0;
        /* Work that stands at the door is not stuck, so that time does not wear our patience. */
        bool at_door = aq_door_is_shut(&gate->door), held = aq_is_all_ahead(lane);
        int64_t since = held ? now : arrived + aq_door_time_shut(&gate->door, now) - shut_before;
        int64_t pause = wait_for_cap(debt, cost, now - arrived), nap = pause;
        if (!nap && !has_room) has_room = !(nap = wait_for_room(lane, cost, queue_limit(lane, debt), since, now));
        if ((at_door || held) && !has_room && !pause) nap = aq_max(nap, aq_min((now - arrived) / 8, LONGEST_POLL));
        struct aq_watch watch = {0};
        /* Work that queues behind a stalled kernel could not use a turn, and may be what frees it. */
        bool needs_turn = gate->has_neighbours && (at_door || !(lane->oldest && gate->overrunning && aq_is_stalled(lane, now)));
        if (!nap && (gate->ahead ? aq_queue_ahead(lane, now) : !needs_turn)) break;
        if (!nap && (aq_take_turn(gate, now, &watch, &nap) || (gate->behind_equal && aq_queue_ahead(lane, now)))) break;

        set_waiting(gate, &waiting, watch.word, now);
        gate->pausers += pause > 0;
        pthread_mutex_unlock(&gate->lock);
        aq_wait_for_change(&watch, watch.word != NULL, nap);
        if (pause || watch.word || at_door) record->time_at_gate += aq_now() - now;
        pthread_mutex_lock(&gate->lock);
        gate->pausers -= pause > 0;
        if (!(usable = lane->timer == timer && lane->stream == stream && !gate->stopped)) break;
        lane->launched_at = aq_max(lane->launched_at, gate->launched_at - AQ_SECOND / 2); /* keeps the lane ours */
    }
    set_waiting(gate, &waiting, false, now);
    record->launched_at = now;
    return usable;
}
