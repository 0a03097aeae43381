/* A fence is a place in a stream, which shows when the work before it has ended.
 *
 * Each has an event, and those are used again. No more can be made while another thread is stuck (queuing.h).
 * Then a fence may be merged into a later one on its stream, which frees its event and makes it pass later. */
#pragma once

#include "gpu.h"

struct aq_fence;

/* For a new context. It takes aq_blocks_lock itself, and the others expect that. */
void aq_stock_fences(const struct aq_gpu *gpu, CUcontext context);

/* These two queue, and let go of the lock meanwhile. */
CUresult aq_place_fence(CUstream stream, struct aq_fence **out);
CUresult aq_await_fence(struct aq_fence *fence, CUstream stream);

bool aq_has_passed(const struct aq_fence *fence);
void aq_drop_fence(struct aq_fence *fence);

/* For contexts that have ended, and their events with them. Their fences still have to be dropped. */
void aq_end_fences(const struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);
bool aq_has_ended(const struct aq_fence *fence);
/* For a context that is about to end while its buffers stay. It waits for its fences, and lets go of the lock meanwhile. */
void aq_outlast_fences(CUcontext context);
