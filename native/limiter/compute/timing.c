#include "timing.h"

#include <stdlib.h>

#include "cap.h"
#include "fellows.h"
#include "lanes.h"

/* Beyond this age the anchor says less than the host's clock does: event times are floats, and clocks drift. */
#define ANCHOR_LIFE AQ_SECOND
#define DRIVER_TIME_SLICE (2500 * AQ_US)
#define SHORTEST_INTERRUPTION (100 * AQ_US) /* a switch to a neighbour's context and back */
#define LARGEST_DRIFT 10000 /* one part in so many */
#define LONGEST_WATCH (50 * AQ_US)
#define TIME_TO_SEE (4 * AQ_US) /* from a launch until the host sees the end of a kernel that does nothing */

struct interval {
    int64_t start, end;
};

bool aq_time_between(CUevent first, CUevent second, int64_t *elapsed) {
    float milliseconds;
    if (aq_cuda.cuEventElapsedTime(&milliseconds, first, second) != CUDA_SUCCESS) return false;
    *elapsed = (int64_t)((double)milliseconds * AQ_MS);
    return true;
}

/* When the segment began on the GPU, by the host's clock. It was not before the start was recorded,
 * and the anchor carries the best such bound forward from earlier segments. */
static int64_t place_in_time(struct aq_timer *timer, struct aq_segment *segment, int64_t elapsed, int64_t now) {
    int64_t start = segment->opened_at, offset;
    if (timer->anchor_time > segment->opened_at - ANCHOR_LIFE && aq_time_between(timer->anchor, segment->start, &offset))
        start = aq_max(start, timer->anchor_time + offset - (llabs(offset) + elapsed) / LARGEST_DRIFT);
    start = aq_min(start, now - elapsed);
    CUevent spare = timer->anchor;
    timer->anchor = segment->end;
    timer->anchor_time = start + elapsed;
    segment->end = spare;
    return start;
}

static bool read_time_stamps(struct aq_lane *lane, struct aq_segment *segment, int64_t now, struct interval *ran) {
    int64_t elapsed;
    if (!aq_time_between(segment->start, segment->end, &elapsed)) return false;
    elapsed = aq_max(elapsed, 0);
    ran->start = place_in_time(lane->timer, segment, elapsed, now);
    ran->end = ran->start + elapsed;
    return true;
}

/* It ended between our last two looks, and the prediction picks the moment. An error here is made up for
 * in the next segment, which begins where this one is taken to end. */
static struct interval from_looks(const struct aq_lane *lane, const struct aq_segment *segment, int64_t now) {
    int64_t start = aq_min(aq_max(aq_max(segment->opened_at, segment->not_started_at), lane->finished_at), now);
    int64_t launched = aq_max(start, segment->closed_at), due = (segment->launches == 1 ? launched : start) + segment->predicted;
    int64_t earliest = aq_max(launched, segment->not_finished_at - TIME_TO_SEE);
    return (struct interval){start, aq_clamp(due, earliest, now - TIME_TO_SEE)};
}

static bool ran_in_slices(const struct aq_gate *gate, const struct aq_segment *segment) {
    return gate->shared_at >= segment->opened_at - DRIVER_TIME_SLICE;
}

/* The most of the segment's time that can have been other tenants'. */
static int64_t disturbance(struct aq_gate *gate, const struct aq_segment *segment, int64_t elapsed, int64_t now) {
    int64_t at_door = aq_max(aq_door_time_shut(&gate->door, now) - segment->door_shut_before, 0);
    if (elapsed < SHORTEST_INTERRUPTION || !ran_in_slices(gate, segment)) return at_door;
    return at_door + elapsed - aq_max(elapsed / gate->sharers - DRIVER_TIME_SLICE, 0);
}

/* A graph below a busy higher priority may never run whole, so its cost is learned without its time at doors.
 * The door in front of a segment lies outside its events. */
static void leave_out_standing(struct aq_timing *timing, const struct aq_segment *segment, struct interval ran) {
    int64_t inside = aq_min(segment->stood - aq_max(ran.start - segment->stood_from, 0), timing->elapsed - timing->starved);
    inside = aq_min(inside, timing->disturbed - 1); /* it still counts as disturbed */
    if (inside <= 0) return;
    timing->elapsed -= inside;
    timing->disturbed -= inside;
}

/* Charges a segment that stood waiting for another rank's pause to end, unless it did no such thing. */
static bool charge_stall(struct aq_gate *gate, const struct aq_segment *segment, struct interval ran, int64_t least_busy) {
    struct aq_record *record = gate->gpu->file.record;
    const struct aq_cost *cost = aq_find_cost(&gate->costs, aq_key_of(segment->work));
    int cap = gate->gpu->cap;
    if (!cap || !cost) return false;
    int64_t usual = segment->launches == 1 ? cost->least : segment->predicted, stalled_at = ran.start + usual;
    int64_t beat = aq_judge_stall(&gate->beats, cap, least_busy - usual, stalled_at, ran.end);
    if (beat) {
        aq_charge_interval(record, cap, ran.start, stalled_at);
        gate->beats.in_doubt += aq_charge_interval(record, 0, stalled_at, beat);
        /* The other rank's time ran out there. With the same account, we next pause when it does. */
        aq_drop_credit(record, stalled_at);
        aq_charge_interval(record, cap, beat, ran.end);
    }
    aq_pay(record, cap, aq_settle_doubt(&gate->beats), ran.end, ran.end);
    return beat;
}

/* The time between the events is an upper bound. The GPU may have stood idle while the host was still
 * launching, or run a neighbour's work, which gives a lower one. The prediction picks between them. */
static void charge_finished(struct aq_lane *lane, struct aq_segment *segment) {
    struct aq_gate *gate = lane->gate;
    int64_t now = aq_now();
    struct interval ran;
    if (segment->polled)
        ran = from_looks(lane, segment, now);
    else if (!read_time_stamps(lane, segment, now, &ran))
        return;
    int64_t elapsed = ran.end - ran.start;
    bool single = segment->launches == 1, in_call = single && segment->work.in_call;
    struct aq_timing timing = {elapsed, in_call ? 0 : aq_clamp(segment->closed_at - ran.start, 0, elapsed),
                               disturbance(gate, segment, elapsed, now)};
    if (!timing.disturbed && !ran_in_slices(gate, segment)) gate->pace.check.untimed -= elapsed;
    if (single && !segment->polled) timing = aq_without_events(timing, segment->recording);
    if (segment->stood) leave_out_standing(&timing, segment, ran);
    if (!charge_stall(gate, segment, ran, aq_least_busy(timing))) {
        int64_t busy = single ? aq_learn_cost(&gate->costs, segment->work, timing)
                              : aq_clamp(segment->predicted, aq_least_busy(timing), elapsed);
        int64_t charged = aq_charge_interval(gate->gpu->file.record, aq_cap_in_force(gate), ran.end - busy, ran.end);
        if (gate->gpu->group) aq_credit_member(gate, segment, segment->polled ? now - ran.start : elapsed, charged, now);
        gate->work_finished += busy;
    }
    lane->finished_at = ran.end;
    lane->progress_at = aq_max(lane->progress_at, ran.end);
    int64_t left = lane->queued_work + (lane->open ? lane->open->predicted : 0);
    lane->drains_at = left ? aq_max(ran.end + left, lane->launched_at) : ran.end;
}

static CUresult look_at(struct aq_segment *segment) {
    if (!segment->polled) return aq_cuda.cuEventQuery(segment->end);
    int64_t now = aq_now();
    CUresult status = aq_cuda.cuEventQuery(segment->end);
    if (status != CUDA_ERROR_NOT_READY) return status;
    segment->not_finished_at = now;
    segment->started = segment->started || aq_cuda.cuEventQuery(segment->start) != CUDA_ERROR_NOT_READY;
    if (!segment->started) segment->not_started_at = now;
    return status;
}

static void harvest_lane(struct aq_lane *lane) {
    CUresult status;
    while (lane->oldest && !aq_is_all_ahead(lane) && (status = look_at(lane->oldest)) != CUDA_ERROR_NOT_READY) {
        struct aq_segment *segment = aq_take_oldest(lane);
        if (status == CUDA_SUCCESS) charge_finished(lane, segment);
        aq_keep_spare(lane->timer, segment);
    }
}

void aq_harvest(struct aq_gate *gate) {
    for (struct aq_lane *lane = gate->lanes; lane; lane = lane->next) harvest_lane(lane);
}

void aq_watch_short_work(struct aq_lane *lane) {
    const struct aq_segment *segment = lane->oldest;
    if (!segment || segment != lane->newest || !segment->polled || aq_is_all_ahead(lane)) return;
    if (!segment->unknown && segment->predicted > LONGEST_WATCH) return;
    for (int64_t until = aq_now() + LONGEST_WATCH; lane->oldest && aq_now() < until;) harvest_lane(lane);
}
