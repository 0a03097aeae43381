#include "delays.h"

#include <stdlib.h>

#include "lanes.h"
#include "timing.h"

enum { REMEMBERED = 4096 };

/* An entry's `owner` is the lane, and its `bytes` is how many delays that had had by then. */
void aq_note_event(struct aq_lane *lane, CUevent event) {
    struct aq_entry *entry = aq_table_add(&lane->gate->events, (uintptr_t)event);
    if (!entry) return;
    entry->owner = (uintptr_t)lane;
    entry->bytes = lane->delays.placed;
    lane->delays.wanted = true;
}

void aq_forget_event(struct aq_gate *gate, CUevent event) {
    struct aq_entry *entry = aq_table_find(&gate->events, (uintptr_t)event);
    if (entry) aq_table_remove(&gate->events, entry);
}

void aq_forget_events(struct aq_gate *gate) {
    free(gate->events.entries);
    gate->events = (struct aq_table){0};
}

static void measure(struct aq_lane *lane) {
    struct aq_delays *delays = &lane->delays;
    for (struct aq_segment *delay; (delay = delays->oldest) && aq_cuda.cuEventQuery(delay->end) != CUDA_ERROR_NOT_READY;) {
        int64_t length = 0, before = delays->totals[delays->measured % REMEMBERED];
        aq_time_between(delay->start, delay->end, &length);
        delays->totals[++delays->measured % REMEMBERED] = before + aq_max(length, 0);
        delays->oldest = delay->next;
        aq_keep_spare(lane->timer, delay);
    }
}

static struct aq_segment *record(struct aq_lane *lane, struct aq_segment *delay, CUevent event) {
    if (AQ_ENQUEUE(lane, aq_cuda.cuEventRecord(event, lane->stream)) == CUDA_SUCCESS) return delay;
    aq_keep_spare(lane->timer, delay);
    return NULL;
}

struct aq_segment *aq_begin_delay(struct aq_lane *lane) {
    struct aq_delays *delays = &lane->delays;
    if (!delays->wanted || !(delays->totals = delays->totals ?: calloc(REMEMBERED, sizeof *delays->totals))) return NULL;
    measure(lane);
    struct aq_segment *delay = aq_take_spare(lane, false);
    return delay ? record(lane, delay, delay->start) : NULL;
}

void aq_end_delay(struct aq_lane *lane, struct aq_segment *delay) {
    struct aq_delays *delays = &lane->delays;
    if (!delay || !record(lane, delay, delay->end)) return;
    *(delays->oldest ? &delays->newest->next : &delays->oldest) = delay;
    delays->newest = delay;
    delays->placed++;
}

int64_t aq_delay_between(struct aq_gate *gate, CUevent start, CUevent end) {
    const struct aq_entry *first = aq_table_find(&gate->events, (uintptr_t)start);
    const struct aq_entry *last = aq_table_find(&gate->events, (uintptr_t)end);
    if (!first || !last || first->owner != last->owner || first->bytes >= last->bytes) return 0;
    struct aq_lane *lane = (struct aq_lane *)first->owner;
    const struct aq_delays *delays = &lane->delays;
    if (first->bytes < delays->first) return 0;
    measure(lane);
    if (last->bytes > delays->measured || first->bytes <= delays->measured - REMEMBERED) return 0;
    return delays->totals[last->bytes % REMEMBERED] - delays->totals[first->bytes % REMEMBERED];
}
