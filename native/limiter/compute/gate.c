#include "gate.h"

#include <stdlib.h>

#include "claim.h"
#include "delays.h"
#include "fellows.h"
#include "lanes.h"
#include "timing.h"

_Atomic int aq_gates_on;

struct aq_gate *aq_gate_create(struct aq_gpu *gpu) {
    struct aq_gate *gate = calloc(1, sizeof *gate);
    if (!gate) return NULL;
    gate->gpu = gpu;
    gate->id = aq_hash_text(aq_grant()->tenant);
    gate->beats.clock_offset = aq_wall_clock_offset();
    gate->neighbours.gpu = gate->door.gpu = gpu;
    gate->door.id = gate->id;
    gate->door.neighbours = &gate->neighbours;
    return gate;
}

static void switch_gate(struct aq_gate *gate, bool on) {
    aq_gates_on += on - gate->on;
    gate->on = on;
    if (on) return;
    aq_readmit_all(gate);
    aq_forget_events(gate);
}

static void harvest_beside_captures(struct aq_gate *gate) {
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_harvest(gate);
    aq_restore_capture(mode);
}

/* An open segment cannot be closed from another thread: its stream may be gone, or being captured. */
static void charge_leftovers(struct aq_gate *gate, int64_t idle_since) {
    harvest_beside_captures(gate);
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next)
        if (lane->open && !lane->closers && !lane->enqueuing && lane->launched_at <= idle_since && !aq_is_ahead(lane))
            aq_abandon_segment(lane);
}

void aq_gate_review(struct aq_gate *gate) {
    unsigned present = aq_scan_neighbours(&gate->neighbours, gate->gpu->directory, gate->id);
    struct aq_fellows fellows = aq_look_at_fellows(gate, aq_now());
    unsigned own = 1u << gate->gpu->priority;
    pthread_mutex_lock(&gate->lock);
    if (!gate->stopped) {
        struct aq_membership *membership = &gate->gpu->file.record->membership;
        if (gate->gpu->group && aq_judge_lot(&gate->lot, membership, fellows.launched_at, aq_now()))
            present |= own;
        gate->crowded = fellows.crowded;
        gate->has_neighbours = present;
        gate->has_lower = present & (own - 1);
        gate->has_equal = present & own;
        gate->has_higher = present >= 2 * own;
        bool doorless = false;
        for (struct aq_timer *timer = gate->timers; timer; timer = timer->next) doorless |= timer->door.unavailable;
        gate->segment_work = gate->has_higher && doorless ? AQ_QUEUE_WITHOUT_DOOR / 2 : AQ_SEGMENT_WORK;
        if (!present) gate->fair = (struct aq_fair_part){0};
        /* A member's own processes are clients of one server too, and only a gate can halt one that is ending. */
        switch_gate(gate, present || gate->gpu->group || gate->gpu->cap);
        charge_leftovers(gate, aq_now() - AQ_LEASE);
        /* Work can come to the door long after its turn was given up, if it had something else to wait for. */
        if (aq_door_stops_work(&gate->door)) pthread_cond_signal(&gate->keeper_needed);
    }
    pthread_mutex_unlock(&gate->lock);
}

void aq_gate_stop(struct aq_gate *gate) {
    if (!aq_lock_within(&gate->lock, AQ_SECOND)) return; /* exit may have been called from inside the gate */
    gate->stopped = true;
    switch_gate(gate, false);
    if (gate->ahead) aq_door_begin_turn(&gate->door);
    charge_leftovers(gate, aq_now());
    if (gate->has_keeper) aq_give_up_turn(gate, aq_now());
    pthread_mutex_unlock(&gate->lock);
}

void aq_gate_halt(struct aq_gate *gate) {
    gate->halted = gate->door.stays_open = true;
    if (!aq_lock_within(&gate->lock, AQ_SECOND)) return;
    aq_readmit_all(gate);
    pthread_mutex_unlock(&gate->lock);
}

CUcontext aq_gate_context(struct aq_gate *gate, size_t index) { return index < AQ_MOST_CONTEXTS ? gate->contexts[index] : NULL; }

void aq_gate_freeze(struct aq_gate *gate) {
    pthread_mutex_lock(&gate->lock);
    for (struct aq_lane *lane = gate->lanes; lane;)
        lane = lane->enqueuing && aq_await_lane(lane, INT64_MAX) ? gate->lanes : lane->next;
    harvest_beside_captures(gate);
}

void aq_gate_thaw(struct aq_gate *gate, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    for (struct aq_timer **link = &gate->timers, *timer; has_ended && (timer = *link);) {
        if (has_ended(timer->context, ended)) {
            *link = timer->next;
            aq_forget_timer(gate, timer);
        } else {
            link = &timer->next;
        }
    }
    aq_publish_contexts(gate);
    pthread_mutex_unlock(&gate->lock);
}
