#include "keeper.h"

#include "claim.h"
#include "timing.h"

#define SHORTEST_NAP (30 * AQ_US)
#define NAP_WHILE_LAUNCHING (400 * AQ_US) /* each look holds up the launching thread */
#define READMIT_INTERVAL (2 * AQ_MS)

/* Work that has shown no progress for a while may be hung, or waiting for the very tenant that it
 * shuts out. Only for lower priorities does a long prediction justify a longer wait. */
bool aq_is_stalled(const struct aq_lane *lane, int64_t now) {
    int64_t expected = 0;
    if (lane->gate->has_lower && lane->oldest) {
        /* It may have been launched before the same work had first finished. */
        const struct aq_cost *cost = aq_find_cost(&lane->gate->costs, aq_key_of(lane->oldest->work));
        expected = aq_max(lane->oldest->predicted, cost ? cost->mean : 0);
    }
    return !aq_is_all_ahead(lane) && now - lane->progress_at > AQ_LONGEST_EXCLUSIVE + expected;
}

/* When the lane's work for this turn should be done. */
static int64_t turn_ends_at(const struct aq_lane *lane) {
    if (!aq_is_ahead(lane)) return lane->drains_at;
    int64_t end = lane->progress_at;
    for (const struct aq_segment *segment = lane->oldest; segment && segment->turn != lane->turn; segment = segment->next)
        end += segment->predicted;
    return end;
}

/* A graph that is at a door at two looks in a row has stood there for as long as that was shut in between. */
static void note_standing(struct aq_gate *gate, bool at_door, int64_t now) {
    int64_t shut = aq_door_time_shut(&gate->door, now);
    for (struct aq_lane *lane = gate->lanes; at_door && gate->stood_at && lane; lane = lane->next) {
        if (!lane->oldest || !lane->oldest->work.has_doors) continue;
        lane->oldest->stood += shut - gate->shut_by_then;
        lane->oldest->stood_from = lane->oldest->stood_from ?: gate->stood_at;
    }
    gate->stood_at = at_door ? now : 0;
    gate->shut_by_then = shut;
}

/* Returns how long to nap. */
static int64_t keep_turn(struct aq_gate *gate) {
    aq_harvest(gate);
    int64_t now = aq_now(), drains_at = 0, active_at = gate->launched_at;
    /* Work that stands at the door is not hung, and keeps up its claim so that its floor is seen. */
    bool at_door = aq_door_stops_work(&gate->door), busy = at_door, stalled = false;
    gate->running |= at_door;
    note_standing(gate, at_door, now);
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) {
        if (aq_is_all_ahead(lane)) continue;
        /* A program that waits for each step gets a moment to launch the next, before an equal's whole queue runs. */
        if (gate->has_equal) active_at = aq_max(active_at, lane->progress_at);
        bool timed = lane->oldest || lane->closers || lane->enqueuing;
        if (timed && at_door) lane->progress_at = now;
        if (timed && aq_is_stalled(lane, now)) {
            stalled = true;
        } else if (timed || (lane->open && now < lane->drains_at)) {
            busy = true;
            drains_at = aq_max(drains_at, turn_ends_at(lane));
        }
    }
    int64_t lingers_until = active_at + AQ_LINGER;
    if (aq_holds_gaps(gate)) lingers_until = aq_max(lingers_until, aq_idle_since(gate) + aq_hold_for(&gate->gaps));
    if (!busy && !stalled && !gate->waiters && !gate->pausers && now < lingers_until) busy = true;

    aq_charge_holding(gate, now);
    bool gave_up = gate->running && !busy;
    if (gave_up || now - gate->admitted_at > READMIT_INTERVAL) aq_readmit_all(gate);
    gate->running &= busy;
    gate->overrunning = stalled;
    aq_publish_claim(gate, now, gave_up);
    /* Looks more often as the end comes near, and less often again the later it is. */
    int64_t nap = drains_at > now ? (drains_at - now) / 2 : drains_at ? (now - drains_at) / 8 : 0;
    /* However soon the work ends, the turn stays until then, and an earlier look would only hold up the next launch. */
    if (!gate->waiters && !gate->pausers && !at_door && gate->has_lower)
        nap = aq_max(nap, gate->launched_at + aq_max(aq_hold_for(&gate->gaps), AQ_LINGER) - now);
    bool launching = !gate->waiters && !gate->pausers && now - gate->launched_at < SHORTEST_NAP;
    return busy ? aq_clamp(nap, launching ? NAP_WHILE_LAUNCHING : SHORTEST_NAP, AQ_KEEPER_NAP) : AQ_KEEPER_NAP;
}

/* Asks for the turn for the work that is queued ahead. Returns how long to wait on `watch`. */
static int64_t ask_for_turn(struct aq_gate *gate, struct aq_watch *watch) {
    int64_t now = aq_now(), patience;
    if (aq_take_turn(gate, now, watch, &patience) == AQ_GO) return AQ_LINGER;
    aq_publish_claim(gate, now, false);
    return gate->overrunning ? aq_min(patience, AQ_KEEPER_NAP) : patience;
}

static void *keep(void *argument) {
    struct aq_gate *gate = argument;
    aq_relax_capture();
    pthread_mutex_lock(&gate->lock);
    for (int64_t nap = AQ_LINGER; !gate->stopped;) {
        if (!gate->running && !gate->overrunning && !gate->ahead && !aq_door_stops_work(&gate->door)) {
            pthread_cond_wait(&gate->keeper_needed, &gate->lock);
            nap = AQ_LINGER;
            continue;
        }
        struct aq_watch watch = {0};
        if (gate->ahead && !gate->running) nap = ask_for_turn(gate, &watch);
        int64_t since = aq_now();
        gate->door.keeper_due_at = since + nap;
        pthread_mutex_unlock(&gate->lock);
        aq_wait_for_change(&watch, watch.word != NULL, nap);
        if (watch.word) gate->gpu->file.record->time_at_gate += aq_now() - since;
        pthread_mutex_lock(&gate->lock);
        if (gate->stopped) break;
        aq_note_forced_turn(gate, aq_now());
        /* While we only wait the driver is left alone, since the program may be holding its locks. */
        if (gate->running || gate->overrunning || aq_door_stops_work(&gate->door)) nap = keep_turn(gate);
    }
    pthread_mutex_unlock(&gate->lock);
    return NULL;
}

void aq_start_keeper(struct aq_gate *gate) {
    gate->has_keeper = gate->has_keeper || aq_start_thread("aliquot-keeper", keep, gate);
}
