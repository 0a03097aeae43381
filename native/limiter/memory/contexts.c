/* Contexts: what one takes when it begins, and what ends with it. */
#include "code.h"
#include "compute/gate.h"
#include "graphs/hooks.h"
#include "holdings.h"
#include "hooks.h"
#include "process.h"
#include "swap/swap.h"

#define SMALLEST_CONTEXT (100 * AQ_MIB)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct aq_table created; /* by cuCtxCreate; any other context draws on the primary one */
/* Held while a primary context starts or ends, so that it is charged exactly once. */
static struct {
    pthread_mutex_t lock;
    bool charged;
} primaries[AQ_MAX_GPUS];

/* Half of a context is the 1 KiB stack of every thread that the card can hold. NVML corrects the rest. */
static int64_t context_estimate(const struct aq_gpu *gpu) {
    return aq_max(aq_resident_threads(gpu) * 2048, SMALLEST_CONTEXT);
}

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
    if (!gpu) return CUDA_SUCCESS;
    int64_t libraries = aq_eager_bytes();
    if (!aq_reserve(gpu, context_estimate(gpu) + libraries)) return CUDA_ERROR_OUT_OF_MEMORY;
    aq_commit(gpu, libraries, 0, false); /* NVML's figure counts them from the next allocation on */
    return CUDA_SUCCESS;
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
    if (entry) aq_swap_context_began(gpu, *context);
    if (entry) aq_code_enters(gpu, *context);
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
    int64_t held = aq_release_contexts(gpu, aq_is_same_context, context);
    aq_code_leaves(gpu, context);
    aq_graphs_lose_contexts(gpu, aq_is_same_context, context);
    aq_swap_freeze();
    aq_gate_freeze(gpu->gate);
    CUresult status = real(context);
    aq_gate_thaw(gpu->gate, aq_is_same_context, context);
    aq_swap_thaw(gpu, aq_is_same_context, context);
    aq_commit(gpu, held, -context_estimate(gpu), false);
    settle_after_end(gpu);
    return status;
}

/* Counts the users of a created context beyond the first. False if there is none to take away. */
static bool count_user(CUcontext context, int change) {
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_find(&created, (uintptr_t)context);
    bool counted = entry && entry->references + change >= 0;
    if (counted) entry->references += change;
    pthread_mutex_unlock(&lock);
    return counted;
}

CUresult aq_context_attached(CUresult status, const CUcontext *context) {
    if (status == CUDA_SUCCESS && aq_limiting()) count_user(*context, 1);
    return status;
}

CUresult aq_detach_context(AQ_REAL(cuCtxDetach) real, CUcontext context) {
    return aq_limiting() && count_user(context, -1) ? real(context) : aq_destroy_context(real, context);
}

CUresult aq_destroy_green_context(AQ_REAL(cuGreenCtxDestroy) real, CUgreenCtx green) {
    CUcontext context = NULL;
    int count = aq_device_count;
    if (count) aq_cuda.cuCtxFromGreenCtx(&context, green);
    aq_swap_green_context_ends(context);
    for (int device = 0; device < count; device++) aq_graphs_lose_contexts(aq_devices[device], aq_is_same_context, context);
    for (int device = 0; device < count; device++) aq_gate_freeze(aq_devices[device]->gate);
    CUresult status = real(green);
    for (int device = 0; device < count; device++) aq_gate_thaw(aq_devices[device]->gate, aq_is_same_context, context);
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
        if (status == CUDA_SUCCESS) aq_swap_context_began(gpu, *out);
        if (status == CUDA_SUCCESS) aq_code_enters(gpu, NULL);
    }
    pthread_mutex_unlock(&primaries[device].lock);
    return status;
}

CUresult aq_end_primary(AQ_REAL(cuDevicePrimaryCtxRelease_v2) real, CUdevice device) {
    struct aq_gpu *gpu = aq_gpu_of_device(device);
    if (!gpu) return real(device);
    pthread_mutex_lock(&primaries[device].lock);
    aq_swap_freeze();
    aq_gate_freeze(gpu->gate);
    CUresult status = real(device);
    unsigned flags;
    int active = 1;
    aq_cuda.cuDevicePrimaryCtxGetState(device, &flags, &active);
    aq_gate_thaw(gpu->gate, active ? NULL : is_primary, NULL);
    aq_swap_thaw(gpu, active ? NULL : is_primary, NULL);
    if (!active && gpu->file.slot) {
        aq_graphs_lose_contexts(gpu, is_primary, NULL);
        int64_t held = aq_release_contexts(gpu, is_primary, NULL);
        aq_commit(gpu, held, primaries[device].charged ? -context_estimate(gpu) : 0, false);
        primaries[device].charged = false;
        aq_code_leaves(gpu, NULL);
        settle_after_end(gpu);
    }
    pthread_mutex_unlock(&primaries[device].lock);
    return status;
}
