/* Which threads are in a call that adds to a stream.
 *
 * Such a call blocks while the stream's queue is full, and holds a lock of the driver's meanwhile. Making an event
 * needs that lock, and so may making a graph or registering memory. The program's call at hand may be the one that
 * frees the stream, so we make nothing of our own while another thread stands there. */
#pragma once

#include "os.h"

/* A copy can take long for its own reasons, so it says less about the queue. */
enum aq_call { AQ_NO_CALL, AQ_QUICK_CALL, AQ_COPY_CALL };

AQ_HOT __thread _Atomic uint8_t *aq_own_call __attribute__((tls_model("initial-exec")));
AQ_RARE _Atomic uint8_t *aq_list_thread(void);

#define AQ_QUEUING_AS(kind, call)                                                                            \
    ({                                                                                                       \
        _Atomic uint8_t *own_call = AQ_SELDOM(!aq_own_call) ? aq_list_thread() : aq_own_call;                \
        atomic_store_explicit(own_call, kind, memory_order_relaxed);                                         \
        __auto_type queued = call;                                                                           \
        atomic_store_explicit(own_call, AQ_NO_CALL, memory_order_relaxed);                                   \
        queued;                                                                                              \
    })
#define AQ_QUEUING(call) AQ_QUEUING_AS(AQ_QUICK_CALL, call)

bool aq_another_is_queuing(void);
/* Whether such a call lasts for longer than one that finds room. It takes that long to tell, once for each call. */
bool aq_another_stands(void);
