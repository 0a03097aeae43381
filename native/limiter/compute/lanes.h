/* A lane is the gate's view of one stream: the segments of work that it has been given and has not finished.
 * These are called with the gate's lock, and with capture relaxed where they call the driver. */
#pragma once

#include "queuing.h"
#include "state.h"

/* Follows each change to the list of timers. */
void aq_publish_contexts(struct aq_gate *gate);
/* NULL when host memory has run out. */
struct aq_lane *aq_find_lane(struct aq_gate *gate, CUcontext context, CUstream stream, const void *thread);

/* Any call that adds to a stream blocks while that stream's queue is full, and the launch that would free it
 * may be another thread's. So such a call is made without the gate's lock, by one thread for each lane. */
#define AQ_ENQUEUE(lane, call)                                                                               \
    ({                                                                                                       \
        aq_begin_enqueuing(lane);                                                                            \
        __auto_type enqueued = AQ_QUEUING(call);                                                             \
        aq_end_enqueuing(lane);                                                                              \
        enqueued;                                                                                            \
    })
void aq_begin_enqueuing(struct aq_lane *lane);
void aq_end_enqueuing(struct aq_lane *lane);
/* Lets go of the lock until no other thread is enqueuing. False if that takes longer than `patience`. */
bool aq_await_lane(struct aq_lane *lane, int64_t patience);

/* A pair of events for the lane. NULL if they cannot be made. */
struct aq_segment *aq_take_spare(const struct aq_lane *lane, bool polled);
void aq_keep_spare(struct aq_timer *timer, struct aq_segment *segment);

/* Whether its segments do without time stamps, because another stream may come to share its hardware queue. */
bool aq_polls(const struct aq_lane *lane, int64_t now);

/* These two enqueue. */
bool aq_open_segment(struct aq_lane *lane, struct aq_work work, int64_t now);
void aq_close_segment(struct aq_lane *lane);
/* Charges an open segment by prediction, where we may not touch its stream. */
void aq_abandon_segment(struct aq_lane *lane);
struct aq_segment *aq_take_oldest(struct aq_lane *lane);

/* The work that was queued ahead can start now, and not before. */
void aq_restart_clocks(struct aq_gate *gate, int64_t now);
/* For a context that has ended, and its events with it. The caller has taken the timer off the gate's list. */
void aq_forget_timer(struct aq_gate *gate, struct aq_timer *timer);
