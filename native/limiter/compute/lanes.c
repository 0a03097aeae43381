#include "lanes.h"

#include <stdlib.h>

#include "cap.h"

/* The clock is read outside the two calls that record events, so that a host thread that is interrupted
 * there counts as a gap and not as work. */
#define RECORDING_TIME (1 * AQ_US)
#define USUAL_ENQUEUING (30 * AQ_US)
#define DEFAULT_QUEUES 8
#define DEFAULT_QUEUES_UNDER_MPS 2
#define POLLING_SPELL (10 * AQ_SECOND)
#define RESERVED_SPARES 32

static int count_queues(const struct aq_gpu *gpu) {
    int given = atoi(getenv("CUDA_DEVICE_MAX_CONNECTIONS") ?: "");
    return given > 0 ? given : gpu->group ? DEFAULT_QUEUES_UNDER_MPS : DEFAULT_QUEUES;
}

void aq_publish_contexts(struct aq_gate *gate) {
    size_t count = 0;
    for (struct aq_timer *timer = gate->timers; timer && count < AQ_MOST_CONTEXTS; timer = timer->next)
        gate->contexts[count++] = timer->context;
    if (count < AQ_MOST_CONTEXTS) gate->contexts[count] = NULL;
}

static struct aq_timer *find_timer(struct aq_gate *gate, CUcontext context) {
    struct aq_timer *timer = gate->timers;
    while (timer && timer->context != context) timer = timer->next;
    if (!timer && (timer = calloc(1, sizeof *timer))) {
        *timer = (struct aq_timer){.next = gate->timers, .context = context, .queues = count_queues(gate->gpu)};
        gate->timers = timer;
        aq_publish_contexts(gate);
    }
    return timer;
}

static void forget_delays(struct aq_lane *lane) {
    struct aq_delays *delays = &lane->delays;
    for (struct aq_segment *delay; (delay = delays->oldest); aq_keep_spare(lane->timer, delay)) delays->oldest = delay->next;
    delays->first = delays->measured = ++delays->placed;
    delays->wanted = false;
}

struct aq_lane *aq_find_lane(struct aq_gate *gate, CUcontext context, CUstream stream, const void *thread) {
    struct aq_lane *unused = NULL;
    int64_t long_ago = gate->launched_at - AQ_SECOND;
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) {
        if (lane->timer && lane->timer->context == context && lane->stream == stream && lane->thread == thread)
            return lane;
        bool empty = !lane->open && !lane->oldest && !lane->closers && !lane->enqueuing;
        if (empty && (!lane->timer || lane->launched_at < long_ago)) unused = lane;
    }
    struct aq_timer *timer = find_timer(gate, context);
    if (timer && !unused && (unused = calloc(1, sizeof *unused))) {
        unused->next = gate->lanes;
        unused->gate = gate; /* read without the lock, so never written again */
        gate->lanes = unused;
    }
    if (!timer || !unused) return NULL;
    forget_delays(unused);
    unused->timer = timer;
    unused->stream = stream;
    unused->thread = thread;
    unused->launched_at = gate->launched_at;
    unused->admitted = unused->behind_bus = false;
    unused->turn = gate->door.turn_wanted - 1;
    return unused;
}

void aq_begin_enqueuing(struct aq_lane *lane) {
    if (!lane->oldest && !lane->open) lane->progress_at = aq_now();
    lane->enqueuing = true;
    pthread_mutex_unlock(&lane->gate->lock);
}

void aq_end_enqueuing(struct aq_lane *lane) {
    aq_lock_eagerly(&lane->gate->lock);
    lane->enqueuing = false;
}

bool aq_await_lane(struct aq_lane *lane, int64_t patience) {
    for (int64_t since = 0; lane->enqueuing;) {
        int64_t now = aq_now(), waited = now - (since = since ?: now);
        if (waited > patience) return false;
        pthread_mutex_unlock(&lane->gate->lock);
        while (aq_now() < now + AQ_US) continue;
        if (waited > USUAL_ENQUEUING) aq_sleep(aq_min(waited / 4, AQ_MS));
        aq_lock_eagerly(&lane->gate->lock);
    }
    return true;
}

static bool create_events(struct aq_timer *timer, struct aq_segment *segment, unsigned flags) {
    if (aq_cuda.cuCtxPushCurrent_v2(timer->context) != CUDA_SUCCESS) return false;
    bool created = (timer->anchor || aq_cuda.cuEventCreate(&timer->anchor, CU_EVENT_DEFAULT) == CUDA_SUCCESS) &&
                   aq_cuda.cuEventCreate(&segment->start, flags) == CUDA_SUCCESS &&
                   aq_cuda.cuEventCreate(&segment->end, flags) == CUDA_SUCCESS;
    aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    return created;
}

static void stock_spares(struct aq_timer *timer, bool polled, int count) {
    while (timer->spare_counts[polled] < count) {
        struct aq_segment *segment = calloc(1, sizeof *segment);
        if (!segment || !create_events(timer, segment, polled ? CU_EVENT_DISABLE_TIMING : CU_EVENT_DEFAULT)) return free(segment);
        segment->polled = polled;
        aq_keep_spare(timer, segment);
    }
}

static int64_t unfinished_since(const struct aq_lane *lane) {
    return lane->oldest || lane->open || lane->enqueuing ? lane->progress_at : INT64_MAX;
}

static bool another_has_waited_longer(const struct aq_lane *own) {
    for (const struct aq_lane *lane = own->gate->lanes; lane; lane = lane->next)
        if (lane->timer == own->timer && unfinished_since(lane) < unfinished_since(own)) return true;
    return false;
}

/* Making an event blocks for as long as another thread stands at a full stream, which the launch at hand may be
 * about to free. So the stream that has waited longest makes them, and keeps a reserve for the others. A stream
 * that got stuck before the gate came on has left no reserve, nor an anchor, and work goes untimed until it moves. */
struct aq_segment *aq_take_spare(const struct aq_lane *lane, bool polled) {
    struct aq_timer *timer = lane->timer;
    if (timer->spare_counts[polled] < RESERVED_SPARES && !another_has_waited_longer(lane) && !aq_another_is_stuck()) {
        stock_spares(timer, false, RESERVED_SPARES);
        stock_spares(timer, true, RESERVED_SPARES);
    }
    if (timer->anchor || !aq_another_is_stuck()) stock_spares(timer, polled, 1);
    struct aq_segment *segment = timer->spares[polled];
    if (!segment) return NULL;
    timer->spares[polled] = segment->next;
    timer->spare_counts[polled]--;
    *segment = (struct aq_segment){.start = segment->start, .end = segment->end, .polled = polled};
    return segment;
}

void aq_keep_spare(struct aq_timer *timer, struct aq_segment *segment) {
    segment->next = timer->spares[segment->polled];
    timer->spares[segment->polled] = segment;
    timer->spare_counts[segment->polled]++;
}

bool aq_polls(const struct aq_lane *own, int64_t now) {
    struct aq_timer *timer = own->timer;
    int busy = 1;
    for (const struct aq_lane *lane = own->gate->lanes; lane; lane = lane->next)
        busy += lane != own && lane->timer == timer && (lane->oldest || (lane->open && now < lane->drains_at));
    if (busy >= timer->queues) timer->polled_until = now + POLLING_SPELL;
    return now < timer->polled_until;
}

bool aq_open_segment(struct aq_lane *lane, struct aq_work work, int64_t now) {
    struct aq_segment *segment = aq_take_spare(lane, aq_polls(lane, now));
    if (!segment) return false;
    segment->work = work;
    segment->turn = lane->turn;
    segment->door_shut_before = aq_door_time_shut(&lane->gate->door, now);
    segment->opened_at = aq_now() + RECORDING_TIME;
    bool was_ahead = aq_is_ahead(lane);
    if (AQ_ENQUEUE(lane, aq_cuda.cuEventRecord(segment->start, lane->stream)) != CUDA_SUCCESS) {
        aq_keep_spare(lane->timer, segment);
        return false;
    }
    if (was_ahead) segment->opened_at = aq_now(); /* the turn may have begun meanwhile */
    segment->recording = aq_now() - segment->opened_at;
    lane->open = segment;
    lane->behind_bus = false;
    return true;
}

static void charge_prediction(struct aq_gate *gate, int64_t predicted, int64_t end) {
    aq_charge_interval(gate->gpu->file.record, aq_cap_in_force(gate), end - predicted, end);
}

void aq_abandon_segment(struct aq_lane *lane) {
    charge_prediction(lane->gate, lane->open->predicted, aq_min(lane->drains_at, aq_now()));
    aq_keep_spare(lane->timer, lane->open);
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
    lane->admitted = false;
    /* Streams can depend on each other unseen, so an event might land behind another's wait for the turn. */
    bool overtaken = aq_door_awaits_turn(&lane->gate->door) && !aq_is_ahead(lane);
    int64_t began = aq_now();
    if (overtaken || AQ_ENQUEUE(lane, aq_cuda.cuEventRecord(segment->end, lane->stream)) != CUDA_SUCCESS) {
        aq_abandon_segment(lane);
        return;
    }
    segment->closed_at = aq_now() - RECORDING_TIME;
    segment->recording += segment->closed_at - began;
    /* A launch that was slow because the driver's queue was full starved nothing. Taking that wait off a
     * first timing would leave nothing of it, and no timing beside a neighbour could prove that wrong. */
    if (segment->unknown && aq_cuda.cuEventQuery(segment->start) == CUDA_ERROR_NOT_READY)
        segment->opened_at = segment->closed_at;
    *(lane->oldest ? &lane->newest->next : &lane->oldest) = segment;
    lane->newest = segment;
    lane->open = NULL;
    count_queued(lane, segment, +1);
}

struct aq_segment *aq_take_oldest(struct aq_lane *lane) {
    struct aq_segment *segment = lane->oldest;
    lane->oldest = segment->next;
    lane->overdraft = lane->patience_spent = 0;
    count_queued(lane, segment, -1);
    return segment;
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

void aq_forget_timer(struct aq_gate *gate, struct aq_timer *timer) {
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) {
        if (lane->timer != timer) continue;
        if (lane->open) aq_abandon_segment(lane);
        charge_prediction(gate, lane->queued_work, aq_now());
        while (lane->oldest) aq_keep_spare(timer, aq_take_oldest(lane));
        forget_delays(lane);
        lane->timer = NULL;
    }
    for (size_t kind = 0; kind < AQ_COUNT(timer->spares); kind++)
        for (struct aq_segment *segment; (segment = timer->spares[kind]); free(segment)) timer->spares[kind] = segment->next;
    aq_door_release(&timer->door);
    free(timer);
}
