/* Whether another thread is stuck at a full stream.
 *
 * A call that adds to a stream blocks while its queue is full, and holds a lock of the driver's meanwhile. Making an
 * event needs that lock, and so may making a graph or registering memory. Any fast launcher fills its stream, and
 * while that moves we only wait a moment. One that does not move may need the program's call at hand to free it, so
 * then we make nothing of our own.
 *
 * Copies are left out. They wait for their stream's work as a matter of course, which says nothing of the queue. */
#pragma once

#include "os.h"

/* A thread sets the first two for itself, and so wipes the last two, which others set. */
enum aq_call { AQ_NO_CALL, AQ_IN_CALL, AQ_WATCHED_CALL, AQ_STUCK_CALL };

AQ_HOT __thread _Atomic enum aq_call *aq_own_call __attribute__((tls_model("initial-exec")));
AQ_RARE _Atomic enum aq_call *aq_list_thread(void);

/* For a call that adds to a stream, and otherwise returns at once. */
#define AQ_QUEUING(call)                                                                                     \
    ({                                                                                                       \
        _Atomic enum aq_call *own_call = AQ_SELDOM(!aq_own_call) ? aq_list_thread() : aq_own_call;           \
        atomic_store_explicit(own_call, AQ_IN_CALL, memory_order_relaxed);                                   \
        __auto_type queued = call;                                                                           \
        atomic_store_explicit(own_call, AQ_NO_CALL, memory_order_relaxed);                                   \
        queued;                                                                                              \
    })

/* Waits for such calls to end, as making an event would. True for one that outlasts our patience, and at once for
 * the rest of that call. So ask only just before making something. */
bool aq_another_is_stuck(void);
