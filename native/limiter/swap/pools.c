#include "pools.h"

#include <stdlib.h>

#include "fences.h"
#include "hooks.h"
#include "memory/hooks.h"
#include "process.h"

/* A buffer that has fitted nothing for this long makes way for one that does. */
#define STALE_AFTER AQ_SECOND

struct aq_pool {
    CUmemoryPool handle; /* NULL once it has been destroyed */
    int64_t used, reserved, most_used, most_reserved;
    uint64_t release_threshold;
    struct aq_pool *next;
};

struct resting {
    struct aq_buffer *buffer;
    struct aq_fence *fence;
    CUstream stream;
    pthread_t thread;
    int64_t since;
    struct resting *next;
};

static struct aq_pool *pools;
static struct resting *newest[AQ_MAX_GPUS];

static struct aq_pool *pool_for(CUmemoryPool handle) {
    struct aq_pool *pool = pools;
    while (pool && pool->handle != handle) pool = pool->next;
    if (pool || !(pool = malloc(sizeof *pool))) return pool;
    *pool = (struct aq_pool){.handle = handle, .next = pools};
    return pools = pool;
}

static void count(struct aq_pool *pool, int64_t used, int64_t reserved) {
    if (!pool) return;
    pool->most_used = aq_max(pool->most_used, pool->used += used);
    pool->most_reserved = aq_max(pool->most_reserved, pool->reserved += reserved);
    if (pool->handle || pool->reserved) return;
    struct aq_pool **link = &pools;
    while (*link != pool) link = &(*link)->next;
    *link = pool->next;
    free(pool);
}

CUmemoryPool aq_handle_of_pool(const struct aq_pool *pool) { return pool ? pool->handle : NULL; }

static int64_t in_use(const struct aq_buffer *buffer) { return (int64_t)buffer->range.size; }

static void leave_pool(struct aq_buffer *buffer) { count(buffer->pool, -in_use(buffer), -buffer->capacity); }

static void push(struct resting **list, struct resting *resting) {
    resting->next = *list;
    *list = resting;
}

static struct resting *take(struct resting **link) {
    struct resting *resting = *link;
    if (resting) *link = resting->next;
    return resting;
}

static void release(struct resting **link) {
    struct aq_buffer *buffer = (*link)->buffer;
    aq_drop_fence((*link)->fence);
    free(take(link));
    count(buffer->pool, 0, -buffer->capacity);
    buffer->pool = NULL;
    aq_delete_buffer(buffer);
}

/* Releases those of one pool, or with NULL of all, that rest since before `time` or lie above what it keeps. */
static void release_passed(const struct aq_gpu *gpu, const struct aq_pool *only, int64_t time, const uint64_t *keep) {
    for (struct resting **link = &newest[gpu->device]; *link;) {
        const struct aq_pool *pool = (*link)->buffer->pool;
        bool surplus = !pool || !pool->handle || (uint64_t)pool->reserved > (keep ? *keep : pool->release_threshold);
        if ((!only || pool == only) && (surplus || (*link)->since < time) && aq_has_passed((*link)->fence))
            release(link);
        else
            link = &(*link)->next;
    }
}

void aq_release_resting(struct aq_gpu *gpu, bool trim) {
    /* Housekeeping does not wait for a swap to end. */
    if (trim ? pthread_mutex_lock(&aq_blocks_lock) : pthread_mutex_trylock(&aq_blocks_lock)) return;
    release_passed(gpu, NULL, trim ? INT64_MAX : 0, NULL);
    pthread_mutex_unlock(&aq_blocks_lock);
}

void aq_end_resting(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    aq_end_fences(gpu, has_ended, ended);
    for (int device = 0; device < aq_device_count; device++) {
        for (struct resting **link = &newest[device]; *link;) {
            const struct aq_buffer *buffer = (*link)->buffer;
            bool buffer_ended = buffer->gpu == gpu && buffer->context && has_ended(buffer->context, ended);
            if (buffer_ended || aq_has_ended((*link)->fence))
                release(link);
            else
                link = &(*link)->next;
        }
    }
}

static bool rests_on(const struct resting *resting, CUstream stream) {
    return resting->stream == stream && (stream != CU_STREAM_PER_THREAD || pthread_equal(resting->thread, pthread_self()));
}

/* Waiting for the fence makes any buffer safe. Taking only these adds no wait that the program did not have.
 * It lets go of the lock for the wait. */
static struct aq_buffer *reuse(const struct aq_gpu *gpu, struct aq_pool *pool, size_t size, CUstream stream) {
    struct resting **best = NULL;
    for (struct resting **link = &newest[gpu->device]; *link; link = &(*link)->next) {
        const struct aq_buffer *buffer = (*link)->buffer;
        int64_t waste = buffer->capacity - aq_round_up(size, 1);
        if (buffer->pool != pool || waste < 0 || waste > aq_max(buffer->capacity / 4, 512)) continue;
        if (best && buffer->capacity >= (*best)->buffer->capacity) continue;
        if (rests_on(*link, stream) || aq_has_passed((*link)->fence)) best = link;
        if (best == link && !waste) break;
    }
    if (!best) return NULL;
    struct resting *resting = take(best);
    struct aq_buffer *buffer = resting->buffer;
    if (aq_await_fence(resting->fence, stream)) return push(&newest[gpu->device], resting), NULL;
    aq_drop_fence(resting->fence);
    free(resting);
    buffer->freed = false;
    buffer->range.size = size; /* within its capacity, so its place among the others stays */
    count(pool, in_use(buffer), 0);
    return buffer;
}

static CUresult allocate(struct aq_gpu *gpu, CUmemoryPool handle, CUdeviceptr *out, size_t size, CUstream stream) {
    CUstreamCaptureMode mode = aq_relax_capture();
    pthread_mutex_lock(&aq_blocks_lock);
    struct aq_pool *pool = pool_for(handle);
    struct aq_buffer *buffer = pool ? reuse(gpu, pool, size, stream) : NULL;
    if (pool && !buffer) release_passed(gpu, pool, aq_now() - STALE_AFTER, &(uint64_t){UINT64_MAX});
    pthread_mutex_unlock(&aq_blocks_lock);
    CUresult status = pool ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    if (pool && !buffer) {
        if ((status = aq_new_buffer(gpu, size, NULL, false, &buffer)) == CUDA_ERROR_OUT_OF_MEMORY) {
            aq_cuda.cuStreamSynchronize(stream); /* its queued frees may make the room */
            status = aq_new_buffer(gpu, size, NULL, true, &buffer);
        }
        pthread_mutex_lock(&aq_blocks_lock);
        if (!status) {
            buffer->leave_pool = leave_pool;
            count(buffer->pool = pool_for(handle), in_use(buffer), buffer->capacity);
        }
        pthread_mutex_unlock(&aq_blocks_lock);
    }
    aq_restore_capture(mode);
    if (!status) *out = buffer->range.base;
    return status;
}

/* Inside a capture the call only adds a node, whose memory is the graph's. */
static struct aq_gpu *gpu_to_stand_in_for(CUmemoryPool pool, const CUdeviceptr *out, size_t size, CUstream stream) {
    struct aq_gpu *gpu = out && size && aq_stream_executes(stream) ? aq_gpu_of_plain_pool(pool) : NULL;
    return aq_swaps_on(gpu) ? gpu : NULL;
}

CUresult aq_swap_allocate_in_order(AQ_REAL(cuMemAllocAsync) real, CUdeviceptr *out, size_t size, CUstream stream) {
    CUmemoryPool pool;
    struct aq_gpu *gpu = aq_elastic && aq_stream_executes(stream) ? aq_gpu_of_stream(stream, &(CUcontext){NULL}) : NULL;
    if (gpu) gpu = aq_cuda.cuDeviceGetMemPool(&pool, gpu->device) ? NULL : gpu_to_stand_in_for(pool, out, size, stream);
    return gpu ? AQ_RESIDENT(allocate(gpu, pool, out, size, stream)) : aq_allocate_in_order(real, out, size, stream);
}

CUresult aq_swap_allocate_from_pool(AQ_REAL(cuMemAllocFromPoolAsync) real, CUdeviceptr *out, size_t size,
                                    CUmemoryPool pool, CUstream stream) {
    struct aq_gpu *gpu = aq_elastic ? gpu_to_stand_in_for(pool, out, size, stream) : NULL;
    return gpu ? AQ_RESIDENT(allocate(gpu, pool, out, size, stream)) : aq_allocate_from_pool(real, out, size, pool, stream);
}

/* It lets go of the lock while the driver has the fence. */
static CUresult lay_to_rest(struct aq_buffer *buffer, CUstream stream) {
    struct resting *resting = malloc(sizeof *resting);
    if (!resting) return CUDA_ERROR_OUT_OF_MEMORY;
    *resting = (struct resting){.buffer = buffer, .stream = stream, .thread = pthread_self(), .since = aq_now()};
    buffer->freed = true;
    CUresult status = aq_place_fence(stream, &resting->fence);
    if (status) return buffer->freed = false, free(resting), status;
    push(&newest[buffer->gpu->device], resting);
    count(buffer->pool, -in_use(buffer), 0);
    return CUDA_SUCCESS;
}

CUresult aq_swap_free_in_order(AQ_REAL(cuMemFreeAsync) real, CUdeviceptr address, CUstream stream) {
    if (!aq_elastic) return aq_free_in_order(real, address, stream);
    CUstreamCaptureMode mode = aq_relax_capture();
    pthread_mutex_lock(&aq_blocks_lock);
    struct aq_buffer *buffer = aq_buffer_at(address);
    bool valid = buffer && buffer->range.base == address && buffer->block && !buffer->freed && aq_stream_executes(stream);
    CUresult status = valid ? lay_to_rest(buffer, stream) : CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_unlock(&aq_blocks_lock);
    aq_restore_capture(mode);
    return buffer ? status : aq_free_in_order(real, address, stream);
}

/* The pool with the lock held, or NULL. */
static struct aq_pool *lock_pool(CUresult status, CUmemoryPool handle) {
    if (status || !aq_elastic) return NULL;
    pthread_mutex_lock(&aq_blocks_lock);
    struct aq_pool *pool = pool_for(handle);
    if (!pool) pthread_mutex_unlock(&aq_blocks_lock);
    return pool;
}

static void trim(const struct aq_pool *pool, const uint64_t *keep) {
    CUstreamCaptureMode mode = aq_relax_capture();
    for (int device = 0; device < aq_device_count; device++) release_passed(aq_devices[device], pool, 0, keep);
    aq_restore_capture(mode);
}

CUresult aq_swap_pool_trimmed(CUresult status, CUmemoryPool handle, size_t keep) {
    struct aq_pool *pool = lock_pool(status, handle);
    if (!pool) return status;
    trim(pool, &(uint64_t){keep});
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

CUresult aq_swap_destroy_pool(AQ_REAL(cuMemPoolDestroy) real, CUmemoryPool handle) {
    CUresult status = aq_destroy_pool(real, handle);
    struct aq_pool *pool = lock_pool(status, handle);
    if (!pool) return status;
    trim(pool, &(uint64_t){0});
    pool->handle = NULL;
    count(pool, 0, 0);
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

CUresult aq_swap_pool_attribute_read(CUresult status, CUmemoryPool handle, CUmemPool_attribute which, void *value) {
    struct aq_pool *pool = lock_pool(status, handle);
    if (!pool) return status;
    trim(pool, NULL); /* the driver would have done so at the last wait */
    int64_t ours = which == CU_MEMPOOL_ATTR_USED_MEM_CURRENT       ? pool->used
                   : which == CU_MEMPOOL_ATTR_USED_MEM_HIGH        ? pool->most_used
                   : which == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ? pool->reserved
                   : which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH    ? pool->most_reserved
                                                                   : 0;
    if (ours) *(cuuint64_t *)value += (cuuint64_t)ours;
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

CUresult aq_swap_pool_attribute_set(CUresult status, CUmemoryPool handle, CUmemPool_attribute which, void *value) {
    struct aq_pool *pool = lock_pool(status, handle);
    if (!pool) return status;
    if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) pool->release_threshold = *(cuuint64_t *)value;
    if (which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) pool->most_used = pool->used;
    if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) pool->most_reserved = pool->reserved;
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

CUresult aq_swap_pool_access_set(CUresult status, CUmemoryPool handle, const CUmemAccessDesc *access, size_t count_of_access) {
    struct aq_gpu *gpu = status == CUDA_SUCCESS && aq_elastic ? aq_gpu_of_plain_pool(handle) : NULL;
    if (!gpu) return status;
    pthread_mutex_lock(&aq_blocks_lock);
    for (const CUmemAccessDesc *one = access; one < access + count_of_access && !status; one++)
        if (one->location.type == CU_MEM_LOCATION_TYPE_DEVICE && one->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE && one->location.id != gpu->device)
            status = aq_admit_peer(gpu, one->location.id);
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}
