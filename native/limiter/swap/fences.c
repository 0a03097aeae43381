#include "fences.h"

#include <stdlib.h>

#include "blocks.h"
#include "process.h"
#include "queuing.h"

/* For each context. While fewer streams than this have fences to pass, two of them can be merged. */
#define RESERVED_EVENTS 256

struct event {
    CUevent handle;
    const struct aq_gpu *gpu;
    CUcontext context;
    struct event *next;
};

/* One without an event has been merged into `later`, or else passed. */
struct aq_fence {
    struct event *event;
    struct aq_fence *later;
    int holders; /* its owner, and the fences that have been merged into it */
    int waiters; /* threads that are handing its event to the driver */
    bool ended;

    /* Two fences are known to be in order if one thread placed them on one stream. */
    pthread_t thread;
    unsigned long long stream_id;
    bool has_stream_id;
    struct aq_fence *older, **link; /* among those with an event */
};

static struct event *spares;
static struct aq_fence *newest;

/* Needs no lock. */
static CUresult make_event(const struct aq_gpu *gpu, CUcontext context, struct event **out) {
    struct event event = {.gpu = gpu, .context = context};
    CUresult status = aq_cuda.cuCtxPushCurrent_v2(context);
    if (status) return status;
    *out = malloc(sizeof **out);
    status = *out ? aq_cuda.cuEventCreate(&event.handle, CU_EVENT_DISABLE_TIMING) : CUDA_ERROR_OUT_OF_MEMORY;
    aq_cuda.cuCtxPopCurrent_v2(&context);
    if (status) return free(*out), *out = NULL, status;
    **out = event;
    return CUDA_SUCCESS;
}

static void keep_spare(struct event *event) {
    event->next = spares;
    spares = event;
}

void aq_stock_fences(const struct aq_gpu *gpu, CUcontext context) {
    if (aq_another_is_stuck()) return;
    CUstreamCaptureMode mode = aq_relax_capture();
    struct event *made[RESERVED_EVENTS];
    size_t count = 0;
    while (count < AQ_COUNT(made) && make_event(gpu, context, &made[count]) == CUDA_SUCCESS) count++;
    aq_restore_capture(mode);
    pthread_mutex_lock(&aq_blocks_lock);
    while (count) keep_spare(made[--count]);
    pthread_mutex_unlock(&aq_blocks_lock);
}

static struct event *take_spare(CUcontext context) {
    struct event **link = &spares;
    while (*link && (*link)->context != context) link = &(*link)->next;
    struct event *event = *link;
    if (event) *link = event->next;
    return event;
}

static struct event *take_event(struct aq_fence *fence) {
    struct event *event = fence->event;
    if ((*fence->link = fence->older)) fence->older->link = fence->link;
    fence->event = NULL;
    return event;
}

static const struct aq_fence *last_of(const struct aq_fence *fence) {
    while (fence->later) fence = fence->later;
    return fence;
}

bool aq_has_passed(const struct aq_fence *fence) {
    const struct event *event = last_of(fence)->event;
    return !event || aq_cuda.cuEventQuery(event->handle) != CUDA_ERROR_NOT_READY;
}

bool aq_has_ended(const struct aq_fence *fence) { return last_of(fence)->ended; }

static bool can_spare(const struct aq_fence *fence, CUcontext context) { return fence->event->context == context && !fence->waiters; }

static bool are_in_order(const struct aq_fence *a, const struct aq_fence *b) {
    return a->has_stream_id && b->has_stream_id && a->stream_id == b->stream_id &&
           a->event->context == b->event->context && pthread_equal(a->thread, b->thread);
}

/* It is the newest fences that are merged, so that the oldest are still passed in time. */
static struct event *reclaim_event(CUcontext context) {
    for (struct aq_fence *fence = newest, *older; fence; fence = older) {
        older = fence->older;
        if (can_spare(fence, context) && aq_has_passed(fence)) keep_spare(take_event(fence));
    }
    struct event *event = take_spare(context);
    if (event) return event;
    for (struct aq_fence *later = newest; later; later = later->older)
        for (struct aq_fence *fence = later->older; fence; fence = fence->older) {
            if (!can_spare(fence, context) || !are_in_order(fence, later)) continue;
            fence->later = later;
            later->holders++;
            return take_event(fence);
        }
    return NULL;
}

/* NULL if one has to be made. It may let go of the lock. */
static struct event *find_event(CUcontext context) {
    struct event *event = take_spare(context);
    if (event) return event;
    pthread_mutex_unlock(&aq_blocks_lock);
    bool stuck = aq_another_is_stuck();
    pthread_mutex_lock(&aq_blocks_lock);
    return stuck ? reclaim_event(context) : NULL;
}

static CUresult record(const struct event *event, CUstream stream) {
    CUresult status = aq_cuda.cuCtxPushCurrent_v2(event->context);
    if (status) return status;
    status = AQ_QUEUING(aq_cuda.cuEventRecord(event->handle, stream));
    aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    return status;
}

CUresult aq_place_fence(CUstream stream, struct aq_fence **out) {
    CUcontext context;
    const struct aq_gpu *gpu = aq_gpu_of_stream(stream, &context);
    if (!gpu) return CUDA_ERROR_INVALID_CONTEXT;
    struct aq_fence *fence = malloc(sizeof *fence);
    if (!fence) return CUDA_ERROR_OUT_OF_MEMORY;
    *fence = (struct aq_fence){.event = find_event(context), .holders = 1, .thread = pthread_self()};

    pthread_mutex_unlock(&aq_blocks_lock);
    fence->has_stream_id = aq_cuda.cuStreamGetId && aq_cuda.cuStreamGetId(stream, &fence->stream_id) == CUDA_SUCCESS;
    CUresult status = (fence->event ? CUDA_SUCCESS : make_event(gpu, context, &fence->event)) ?: record(fence->event, stream);
    pthread_mutex_lock(&aq_blocks_lock);

    if (status && fence->event) keep_spare(fence->event);
    if (status) return free(fence), status;
    if ((fence->older = newest)) newest->link = &fence->older;
    fence->link = &newest;
    *out = newest = fence;
    return CUDA_SUCCESS;
}

CUresult aq_await_fence(struct aq_fence *fence, CUstream stream) {
    while (fence->later) fence = fence->later;
    if (!fence->event) return CUDA_SUCCESS;
    CUevent event = fence->event->handle;
    fence->waiters++;
    pthread_mutex_unlock(&aq_blocks_lock);
    CUresult status = AQ_QUEUING(aq_cuda.cuStreamWaitEvent(stream, event, 0));
    pthread_mutex_lock(&aq_blocks_lock);
    fence->waiters--;
    return status;
}

void aq_drop_fence(struct aq_fence *fence) {
    for (struct aq_fence *later; fence && --fence->holders == 0; fence = later) {
        later = fence->later;
        if (fence->event) keep_spare(take_event(fence));
        free(fence);
    }
}

void aq_end_fences(const struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    for (struct aq_fence *fence = newest, *older; fence; fence = older) {
        older = fence->older;
        if (fence->event->gpu != gpu || !has_ended(fence->event->context, ended)) continue;
        fence->ended = true;
        free(take_event(fence));
    }
    for (struct event **link = &spares, *event; (event = *link);) {
        if (event->gpu == gpu && has_ended(event->context, ended)) {
            *link = event->next;
            free(event);
        } else {
            link = &event->next;
        }
    }
}

static bool is_needed(CUcontext context) {
    const struct aq_fence *fence = newest;
    while (fence && (fence->event->context != context || (!fence->waiters && aq_has_passed(fence)))) fence = fence->older;
    return fence;
}

void aq_outlast_fences(CUcontext context) {
    while (is_needed(context)) {
        pthread_mutex_unlock(&aq_blocks_lock);
        aq_sleep(AQ_MS);
        pthread_mutex_lock(&aq_blocks_lock);
    }
    for (int device = 0; device < aq_device_count; device++) aq_end_fences(aq_devices[device], aq_is_same_context, context);
}
