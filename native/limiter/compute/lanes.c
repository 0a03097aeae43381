/* Times the work on each stream, and charges it once it has finished. */
#include <stdlib.h>

#include "cap.h"
#include "state.h"

/* Beyond this age the anchor says less than the host's clock does: event times are floats, and clocks drift. */
#define ANCHOR_LIFE AQ_SECOND
/* The clock is read outside the two calls that record events, so that a host thread that is interrupted
 * there counts as a gap and not as work. */
#define RECORDING_TIME (1 * AQ_US)
#define DRIVER_TIME_SLICE (2500 * AQ_US)
#define LARGEST_DRIFT 10000 /* one part in so many */

static struct aq_timer *find_timer(struct aq_gate *gate, CUcontext context) {
    struct aq_timer *timer = gate->timers;
    while (timer && timer->context != context) timer = timer->next;
    if (!timer && (timer = calloc(1, sizeof *timer))) {
        *timer = (struct aq_timer){.next = gate->timers, .context = context};
        gate->timers = timer;
    }
    return timer;
}

struct aq_lane *aq_find_lane(struct aq_gate *gate, CUcontext context, CUstream stream, const void *thread) {
    struct aq_lane *unused = NULL;
    int64_t long_ago = gate->launched_at - AQ_SECOND;
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) {
        if (lane->timer && lane->timer->context == context && lane->stream == stream && lane->thread == thread)
            return lane;
        bool empty = !lane->open && !lane->oldest && !lane->closers;
        if (empty && (!lane->timer || lane->launched_at < long_ago)) unused = lane;
    }
    struct aq_timer *timer = find_timer(gate, context);
    if (timer && !unused && (unused = calloc(1, sizeof *unused))) {
        unused->next = gate->lanes;
        unused->gate = gate; /* read without the lock, so never written again */
        gate->lanes = unused;
    }
    if (!timer || !unused) return NULL;
    unused->timer = timer;
    unused->stream = stream;
    unused->thread = thread;
    unused->launched_at = gate->launched_at;
    unused->admitted = false;
    unused->turn = gate->door.turn_wanted - 1;
    return unused;
}

static bool create_events(struct aq_timer *timer, struct aq_segment *segment) {
    if (aq_cuda.cuCtxPushCurrent_v2(timer->context) != CUDA_SUCCESS) return false;
    bool created = (timer->anchor || aq_cuda.cuEventCreate(&timer->anchor, CU_EVENT_DEFAULT) == CUDA_SUCCESS) &&
                   aq_cuda.cuEventCreate(&segment->start, CU_EVENT_DEFAULT) == CUDA_SUCCESS &&
                   aq_cuda.cuEventCreate(&segment->end, CU_EVENT_DEFAULT) == CUDA_SUCCESS;
    aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    return created;
}

static void keep_spare(struct aq_timer *timer, struct aq_segment *segment) {
    segment->next = timer->spares;
    timer->spares = segment;
}

/* The most of the segment's time that can have been other tenants'. */
static int64_t disturbance(struct aq_gate *gate, const struct aq_segment *segment, int64_t elapsed, int64_t now) {
    int64_t at_door = aq_max(aq_door_time_shut(&gate->door, now) - segment->door_shut_before, 0);
    if (gate->shared_at < segment->opened_at - DRIVER_TIME_SLICE) return at_door;
    return at_door + elapsed - aq_max(elapsed / gate->sharers - DRIVER_TIME_SLICE, 0);
}

bool aq_open_segment(struct aq_lane *lane, struct aq_work work, int64_t now) {
    struct aq_timer *timer = lane->timer;
    struct aq_segment *segment = timer->spares;
    if (segment) {
        timer->spares = segment->next;
    } else if (!(segment = calloc(1, sizeof *segment)) || !create_events(timer, segment)) {
        free(segment);
        return false;
    }
    int64_t opened_at = aq_now() + RECORDING_TIME;
    if (aq_cuda.cuEventRecord(segment->start, lane->stream) != CUDA_SUCCESS) {
        keep_spare(timer, segment);
        return false;
    }
    *segment = (struct aq_segment){.start = segment->start, .end = segment->end, .opened_at = opened_at, .work = work,
                                   .turn = lane->turn,
                                   .door_shut_before = aq_door_time_shut(&lane->gate->door, now)};
    if (!lane->oldest) lane->progress_at = now;
    lane->open = segment;
    return true;
}

static void charge(struct aq_gate *gate, int64_t start, int64_t end) {
    aq_charge_interval(gate->gpu->file.record, aq_cap_in_force(gate), start, end);
}

void aq_abandon_segment(struct aq_lane *lane) {
    int64_t end = aq_min(lane->drains_at, aq_now());
    charge(lane->gate, end - lane->open->predicted, end);
    keep_spare(lane->timer, lane->open);
    lane->open = NULL;
    lane->admitted = false;
}

static void count_queued(struct aq_lane *lane, const struct aq_segment *segment, int sign) {
    lane->queued_work += sign * segment->predicted;
    lane->queued_launches += sign * segment->launches;
    lane->queued_own_commands += sign * 2 * (1 + segment->doors);
    lane->queued_unknown += sign * segment->unknown;
}

void aq_close_segment(struct aq_lane *lane) {
    struct aq_segment *segment = lane->open;
    if (!segment) return;
    /* Streams can depend on each other unseen, so an event might land behind another's wait for the turn. */
    bool overtaken = aq_door_awaits_turn(&lane->gate->door) && !aq_is_ahead(lane);
    if (overtaken || aq_cuda.cuEventRecord(segment->end, lane->stream) != CUDA_SUCCESS) {
        aq_abandon_segment(lane);
        return;
    }
    segment->closed_at = aq_now() - RECORDING_TIME;
    /* A launch that was slow because the driver's queue was full starved nothing. Taking that wait off a
     * first timing would leave nothing of it, and no timing beside a neighbour could prove that wrong. */
    if (segment->unknown && aq_cuda.cuEventQuery(segment->start) == CUDA_ERROR_NOT_READY)
        segment->opened_at = segment->closed_at;
    *(lane->oldest ? &lane->newest->next : &lane->oldest) = segment;
    lane->newest = segment;
    lane->open = NULL;
    lane->admitted = false;
    count_queued(lane, segment, +1);
}

static bool time_between(CUevent first, CUevent second, int64_t *elapsed) {
    float milliseconds;
    if (aq_cuda.cuEventElapsedTime(&milliseconds, first, second) != CUDA_SUCCESS) return false;
    *elapsed = (int64_t)((double)milliseconds * AQ_MS);
    return true;
}

/* When the segment began on the GPU, by the host's clock. It was not before the start was recorded,
 * and the anchor carries the best such bound forward from earlier segments. */
static int64_t place_in_time(struct aq_timer *timer, struct aq_segment *segment, int64_t elapsed, int64_t now) {
    int64_t start = segment->opened_at, offset;
    if (timer->anchor_time > segment->opened_at - ANCHOR_LIFE && time_between(timer->anchor, segment->start, &offset))
        start = aq_max(start, timer->anchor_time + offset - (llabs(offset) + elapsed) / LARGEST_DRIFT);
    start = aq_min(start, now - elapsed);
    CUevent spare = timer->anchor;
    timer->anchor = segment->end;
    timer->anchor_time = start + elapsed;
    segment->end = spare;
    return start;
}

/* The time between the events is an upper bound. The GPU may have stood idle while the host was still
 * launching, or run a neighbour's work, which gives a lower one. The prediction picks between them. */
static void charge_finished(struct aq_lane *lane, struct aq_segment *segment) {
    struct aq_gate *gate = lane->gate;
    int64_t now = aq_now(), elapsed;
    if (!time_between(segment->start, segment->end, &elapsed)) return;
    elapsed = aq_max(elapsed, 0);
    int64_t start = place_in_time(lane->timer, segment, elapsed, now), end = start + elapsed;
    bool single = segment->launches == 1, in_call = single && segment->work.in_call;
    struct aq_timing timing = {elapsed, in_call ? 0 : aq_clamp(segment->closed_at - start, 0, elapsed),
                               disturbance(gate, segment, elapsed, now)};
    int64_t busy = single ? aq_learn_cost(&gate->costs, segment->work, timing)
                          : aq_clamp(segment->predicted, aq_least_busy(timing), elapsed);
    charge(gate, end - busy, end);
    lane->progress_at = aq_max(lane->progress_at, end);
    int64_t left = lane->queued_work + (lane->open ? lane->open->predicted : 0);
    lane->drains_at = left ? aq_max(end + left, lane->launched_at) : end;
}

static struct aq_segment *take_oldest(struct aq_lane *lane) {
    struct aq_segment *segment = lane->oldest;
    lane->oldest = segment->next;
    lane->overdraft = lane->patience_spent = 0;
    count_queued(lane, segment, -1);
    return segment;
}

void aq_harvest(struct aq_gate *gate) {
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) {
        CUresult status;
        while (lane->oldest && !aq_is_all_ahead(lane) &&
               (status = aq_cuda.cuEventQuery(lane->oldest->end)) != CUDA_ERROR_NOT_READY) {
            struct aq_segment *segment = take_oldest(lane);
            if (status == CUDA_SUCCESS) charge_finished(lane, segment);
            keep_spare(lane->timer, segment);
        }
    }
}

void aq_restart_clocks(struct aq_gate *gate, int64_t now) {
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) {
        if (!aq_is_ahead(lane)) continue;
        if (aq_is_all_ahead(lane)) lane->progress_at = now;
        for (struct aq_segment *segment = lane->oldest; segment; segment = segment->next)
            if (segment->turn == lane->turn) segment->opened_at = segment->closed_at = now;
        if (lane->open) lane->open->opened_at = now;
        lane->drains_at = now + lane->queued_work + (lane->open ? lane->open->predicted : 0);
    }
}

/* The events have ended with their context, so only our side of them is freed. */
static void forget_timer(struct aq_timer *timer) {
    for (struct aq_segment *segment; (segment = timer->spares); free(segment)) timer->spares = segment->next;
    aq_door_release(&timer->door);
    free(timer);
}

void aq_gate_freeze(struct aq_gate *gate) {
    pthread_mutex_lock(&gate->lock);
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_harvest(gate);
    aq_restore_capture(mode);
}

static void forget_lane(struct aq_lane *lane) {
    int64_t now = aq_now();
    if (lane->open) aq_abandon_segment(lane);
    charge(lane->gate, now - lane->queued_work, now);
    while (lane->oldest) keep_spare(lane->timer, take_oldest(lane));
    lane->timer = NULL;
}

void aq_gate_thaw(struct aq_gate *gate, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    for (struct aq_timer **link = &gate->timers, *timer; has_ended && (timer = *link);) {
        if (!has_ended(timer->context, ended)) {
            link = &timer->next;
            continue;
        }
        for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next)
            if (lane->timer == timer) forget_lane(lane);
        *link = timer->next;
        forget_timer(timer);
    }
    pthread_mutex_unlock(&gate->lock);
}
