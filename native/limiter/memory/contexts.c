/* Contexts, and what lives inside one without being a buffer: modules, stacks and the device heap. */
#include "compute/gate.h"
#include "holdings.h"
#include "hooks.h"
#include "process.h"

#define SMALLEST_CONTEXT (100 * AQ_MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct aq_table created; /* by cuCtxCreate; any other context draws on the primary one */
/* Held while a primary context starts or ends, so that it is charged exactly once. */
static struct {
    pthread_mutex_t lock;
    bool charged;
} primaries[AQ_MAX_GPUS];

static int64_t resident_threads(const struct aq_gpu *gpu) {
    int multiprocessors = 0, threads = 0;
    aq_cuda.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->device);
    aq_cuda.cuDeviceGetAttribute(&threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, gpu->device);
    return (int64_t)multiprocessors * threads;
}

/* Half of a context is the 1 KiB stack of every thread that the card can hold. NVML corrects the rest. */
static int64_t context_estimate(const struct aq_gpu *gpu) {
    return aq_max(resident_threads(gpu) * 2048, SMALLEST_CONTEXT);
}

static bool is_same(CUcontext context, CUcontext ended) { return context == ended; }

static bool is_primary(CUcontext context, CUcontext unused) {
    (void)unused;
    pthread_mutex_lock(&lock);
    bool primary = !aq_table_find(&created, (uintptr_t)context);
    pthread_mutex_unlock(&lock);
    return primary;
}

static bool has_context(const struct aq_gpu *gpu) {
    unsigned flags;
    int active = 0;
    aq_cuda.cuDevicePrimaryCtxGetState(gpu->device, &flags, &active);
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < created.capacity; i++) active |= created.entries[i].key && created.entries[i].gpu == gpu;
    pthread_mutex_unlock(&lock);
    return active;
}

static void settle_after_end(struct aq_gpu *gpu) {
    /* NVML stops listing a process that has no context, so settling alone would not clear it. */
    if (!has_context(gpu)) aq_forget_unexplained(gpu);
    aq_settle(gpu);
}

CUresult aq_reserve_context(CUdevice device) {
    struct aq_gpu *gpu = aq_gpu_of_device(device);
    return !gpu || aq_reserve(gpu, context_estimate(gpu)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static void commit_context(struct aq_gpu *gpu, bool exists) {
    aq_commit(gpu, context_estimate(gpu), exists ? context_estimate(gpu) : 0, false);
    aq_note_possible_growth();
}

CUresult aq_context_created(CUresult status, const CUcontext *context, CUdevice device) {
    struct aq_gpu *gpu = aq_gpu_of_device(device);
    if (!gpu) return status;
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = status == CUDA_SUCCESS ? aq_table_add(&created, (uintptr_t)*context) : NULL;
    if (entry) entry->gpu = gpu;
    pthread_mutex_unlock(&lock);
    commit_context(gpu, entry);
    return status;
}

CUresult aq_destroy_context(AQ_REAL(cuCtxDestroy_v2) real, CUcontext context) {
    if (!aq_limiting()) return real(context);
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_find(&created, (uintptr_t)context);
    struct aq_gpu *gpu = entry ? entry->gpu : NULL;
    if (entry) aq_table_remove(&created, entry);
    pthread_mutex_unlock(&lock);
    if (!gpu) return real(context);

    /* Its handle and addresses can be given out again at once, so we let go of them first. */
    int64_t held = aq_release_contexts(gpu, is_same, context);
    aq_gate_freeze(gpu->gate);
    CUresult status = real(context);
    aq_gate_thaw(gpu->gate, is_same, context);
    aq_commit(gpu, held, -context_estimate(gpu), false);
    settle_after_end(gpu);
    return status;
}

CUresult aq_destroy_green_context(AQ_REAL(cuGreenCtxDestroy) real, CUgreenCtx green) {
    CUcontext context = NULL;
    int count = aq_device_count;
    if (count) aq_cuda.cuCtxFromGreenCtx(&context, green);
    for (int device = 0; device < count; device++) aq_gate_freeze(aq_devices[device]->gate);
    CUresult status = real(green);
    for (int device = 0; device < count; device++) aq_gate_thaw(aq_devices[device]->gate, is_same, context);
    aq_note_possible_growth();
    return status;
}

CUresult aq_retain_primary(AQ_REAL(cuDevicePrimaryCtxRetain) real, CUcontext *out, CUdevice device) {
    struct aq_gpu *gpu = aq_gpu_of_device(device);
    if (!gpu) return real(out, device);
    pthread_mutex_lock(&primaries[device].lock);
    CUresult status;
    if (primaries[device].charged) {
        status = real(out, device);
    } else if ((status = aq_reserve_context(device)) == CUDA_SUCCESS) {
        status = real(out, device);
        commit_context(gpu, primaries[device].charged = status == CUDA_SUCCESS);
    }
    pthread_mutex_unlock(&primaries[device].lock);
    return status;
}

CUresult aq_end_primary(AQ_REAL(cuDevicePrimaryCtxRelease_v2) real, CUdevice device) {
    struct aq_gpu *gpu = aq_gpu_of_device(device);
    if (!gpu) return real(device);
    pthread_mutex_lock(&primaries[device].lock);
    aq_gate_freeze(gpu->gate);
    CUresult status = real(device);
    unsigned flags;
    int active = 1;
    aq_cuda.cuDevicePrimaryCtxGetState(device, &flags, &active);
    aq_gate_thaw(gpu->gate, active ? NULL : is_primary, NULL);
    if (!active && gpu->file.slot) {
        int64_t held = aq_release_contexts(gpu, is_primary, NULL);
        aq_commit(gpu, held, primaries[device].charged ? -context_estimate(gpu) : 0, false);
        primaries[device].charged = false;
        settle_after_end(gpu);
    }
    pthread_mutex_unlock(&primaries[device].lock);
    return status;
}

CUresult aq_set_context_limit(AQ_REAL(cuCtxSetLimit) real, CUlimit limit, size_t value) {
    struct aq_gpu *gpu = aq_current_gpu();
    size_t before;
    bool takes_memory =
        limit == CU_LIMIT_STACK_SIZE || limit == CU_LIMIT_MALLOC_HEAP_SIZE || limit == CU_LIMIT_PRINTF_FIFO_SIZE;
    int64_t growth = 0;
    if (gpu && takes_memory && aq_cuda.cuCtxGetLimit(&before, limit) == CUDA_SUCCESS && value > before) {
        growth = aq_round_up(value - before, 1);
        if (limit == CU_LIMIT_STACK_SIZE) growth = aq_min(growth, INT32_MAX) * resident_threads(gpu);
        if (!aq_reserve(gpu, growth)) return CUDA_ERROR_OUT_OF_MEMORY;
    }
    CUresult status = real(limit, value);
    if (!gpu) return status;
    aq_commit(gpu, growth, 0, false);
    aq_settle(gpu);
    return status;
}

CUresult aq_module_loaded(CUresult status, const CUmodule *module) {
    struct aq_gpu *gpu = status == CUDA_SUCCESS ? aq_current_gpu() : NULL;
    if (!gpu || !gpu->memory_limit) {
        aq_note_possible_growth();
        return status;
    }
    /* Nothing tells a module's size beforehand, so one that does not fit is unloaded again. */
    int64_t growth = aq_settle(gpu);
    if (growth <= 0 || aq_may_keep(gpu, growth)) return status;
    aq_cuda.cuModuleUnload(*module);
    aq_settle(gpu);
    return CUDA_ERROR_OUT_OF_MEMORY;
}
