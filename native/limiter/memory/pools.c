/* Stream-ordered allocation. A pool is charged what it has reserved, not what is in use. */
#include "caches.h"
#include "hooks.h"
#include "process.h"
#include "queuing.h"
#include "table.h"

/* Held while we ask about a pool, so that it cannot be destroyed meanwhile. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct aq_table pools; /* an entry without a GPU is host memory, or another process's. One with `references` is not plain */

static int64_t attribute(uint64_t pool, CUmemPool_attribute which) {
    cuuint64_t value = 0;
    aq_cuda.cuMemPoolGetAttribute((CUmemoryPool)pool, which, &value);
    return (int64_t)value;
}

/* Ends a reservation and returns the pool's growth. */
static int64_t recount(struct aq_entry *pool, int64_t reserved) {
    int64_t growth = attribute(pool->key, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) - pool->bytes;
    pool->bytes += growth;
    aq_commit(pool->gpu, reserved, growth, pool->managed);
    return growth;
}

void aq_recount_pools(struct aq_gpu *gpu, bool trim) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < pools.capacity; i++) {
        struct aq_entry *pool = &pools.entries[i];
        if (!pool->key || pool->gpu != gpu) continue;
        if (trim) aq_cuda.cuMemPoolTrimTo((CUmemoryPool)pool->key, 0);
        recount(pool, 0);
    }
    pthread_mutex_unlock(&lock);
}

static bool is_default_managed_pool(CUmemoryPool handle, CUmemLocationType type, int id) {
    CUmemoryPool candidate;
    return aq_cuda.cuMemGetDefaultMemPool &&
           aq_cuda.cuMemGetDefaultMemPool(&candidate, &(CUmemLocation){.type = type, .id = id},
                                          CU_MEM_ALLOCATION_TYPE_MANAGED) == CUDA_SUCCESS &&
           candidate == handle;
}

/* A pool that we did not see created is one of the driver's own. */
static struct aq_entry *find_pool(CUmemoryPool handle) {
    struct aq_entry *pool = aq_table_find(&pools, (uintptr_t)handle);
    if (pool || !handle || !(pool = aq_table_add(&pools, (uintptr_t)handle))) return pool;
    CUmemoryPool candidate;
    for (CUdevice device = 0; device < aq_device_count && !pool->gpu; device++)
        if (aq_cuda.cuDeviceGetDefaultMemPool(&candidate, device) == CUDA_SUCCESS && candidate == handle)
            pool->gpu = aq_devices[device];
    for (CUdevice device = 0; device < aq_device_count && !pool->gpu; device++)
        if ((pool->managed = is_default_managed_pool(handle, CU_MEM_LOCATION_TYPE_DEVICE, device)))
            pool->gpu = aq_devices[device];
    if (!pool->gpu && (pool->managed = is_default_managed_pool(handle, CU_MEM_LOCATION_TYPE_NONE, 0)))
        pool->gpu = aq_current_gpu();
    return pool;
}

struct aq_gpu *aq_gpu_of_plain_pool(CUmemoryPool handle) {
    CUstreamCaptureMode mode = aq_relax_capture();
    pthread_mutex_lock(&lock);
    const struct aq_entry *pool = find_pool(handle);
    struct aq_gpu *gpu = pool && !pool->managed && !pool->references ? pool->gpu : NULL;
    pthread_mutex_unlock(&lock);
    aq_restore_capture(mode);
    return gpu;
}

/* A pool that cannot serve the whole request from what it has idle grows by the whole request. */
static struct aq_gpu *shortfall(CUmemoryPool handle, size_t size, int64_t *bytes) {
    pthread_mutex_lock(&lock);
    struct aq_entry *pool = find_pool(handle);
    struct aq_gpu *gpu = pool ? pool->gpu : NULL;
    *bytes = 0;
    if (gpu && size > AQ_CACHE_STEP) { /* a smaller request can overshoot by one step at most */
        recount(pool, 0);
        int64_t idle = pool->bytes - attribute(pool->key, CU_MEMPOOL_ATTR_USED_MEM_CURRENT);
        if (aq_round_up(size, 1) > idle) *bytes = aq_round_up(size, AQ_CACHE_STEP);
    }
    pthread_mutex_unlock(&lock);
    return gpu;
}

struct attempt {
    CUmemoryPool pool;
    CUstream stream;
    struct aq_gpu *gpu;
    int64_t reserved;
};

static bool begin(struct attempt *attempt, CUmemoryPool pool, size_t size, CUstream stream) {
    *attempt = (struct attempt){pool, stream, NULL, 0};
    /* Inside a capture this only adds a node, which is charged when the graph is launched. */
    if (!aq_limiting() || !aq_stream_executes(stream)) return true;
    CUstreamCaptureMode mode = aq_relax_capture();
    attempt->gpu = shortfall(pool, size, &attempt->reserved);
    aq_restore_capture(mode);
    return !attempt->reserved || aq_reserve_in_order(attempt->gpu, attempt->reserved, stream);
}

static CUresult finish(const struct attempt *attempt, CUresult status, CUdeviceptr *address) {
    if (!attempt->gpu) return status;
    CUstreamCaptureMode mode = aq_relax_capture();
    pthread_mutex_lock(&lock);
    struct aq_entry *pool = aq_table_find(&pools, (uintptr_t)attempt->pool);
    int64_t growth = pool ? recount(pool, attempt->reserved) : 0;
    pthread_mutex_unlock(&lock);
    if (!pool) aq_commit(attempt->gpu, attempt->reserved, 0, false);

    if (status == CUDA_SUCCESS && growth > attempt->reserved && !aq_may_keep(attempt->gpu, growth)) {
        /* The pool gives memory back only once the host has seen the free complete. */
        aq_cuda.cuMemFreeAsync(*address, attempt->stream);
        aq_cuda.cuStreamSynchronize(attempt->stream);
        aq_recount_pools(attempt->gpu, true);
        *address = 0;
        status = CUDA_ERROR_OUT_OF_MEMORY;
    }
    aq_restore_capture(mode);
    return status;
}

CUresult aq_allocate_in_order(AQ_REAL(cuMemAllocAsync) real, CUdeviceptr *out, size_t size, CUstream stream) {
    CUcontext context;
    CUmemoryPool pool = NULL;
    struct aq_gpu *gpu = aq_limiting() && aq_stream_executes(stream) ? aq_gpu_of_stream(stream, &context) : NULL;
    if (!gpu || aq_cuda.cuDeviceGetMemPool(&pool, gpu->device) != CUDA_SUCCESS) return real(out, size, stream);
    struct attempt attempt;
    if (!begin(&attempt, pool, size, stream)) return CUDA_ERROR_OUT_OF_MEMORY;
    return finish(&attempt, AQ_QUEUING(real(out, size, stream)), out);
}

CUresult aq_allocate_from_pool(AQ_REAL(cuMemAllocFromPoolAsync) real, CUdeviceptr *out, size_t size,
                               CUmemoryPool pool, CUstream stream) {
    struct attempt attempt;
    if (!begin(&attempt, pool, size, stream)) return CUDA_ERROR_OUT_OF_MEMORY;
    return finish(&attempt, AQ_QUEUING(real(out, size, pool, stream)), out);
}

CUresult aq_pool_created(CUresult status, const CUmemoryPool *handle, const CUmemPoolProps *properties) {
    if (status != CUDA_SUCCESS || !aq_limiting()) return status;
    bool managed = properties->allocType == CU_MEM_ALLOCATION_TYPE_MANAGED;
    bool special = properties->handleTypes || properties->maxSize || properties->usage;
    struct aq_gpu *gpu = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE
                             ? aq_gpu_of_device(properties->location.id)
                         : managed ? aq_current_gpu() ?: aq_devices[0]
                                   : NULL;
    pthread_mutex_lock(&lock);
    struct aq_entry *pool = aq_table_add(&pools, (uintptr_t)*handle);
    if (pool) *pool = (struct aq_entry){pool->key, gpu, .references = special, .managed = managed};
    pthread_mutex_unlock(&lock);
    return status;
}

CUresult aq_destroy_pool(AQ_REAL(cuMemPoolDestroy) real, CUmemoryPool handle) {
    if (!aq_limiting()) return real(handle);
    pthread_mutex_lock(&lock);
    CUresult status = real(handle);
    struct aq_entry *pool = status == CUDA_SUCCESS ? aq_table_find(&pools, (uintptr_t)handle) : NULL;
    if (pool && pool->gpu) aq_commit(pool->gpu, 0, -pool->bytes, pool->managed);
    if (pool) aq_table_remove(&pools, pool);
    pthread_mutex_unlock(&lock);
    aq_note_possible_growth(); /* buffers that are still in use outlive their pool */
    return status;
}
