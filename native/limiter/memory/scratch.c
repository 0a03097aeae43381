#include "scratch.h"

#include <stdlib.h>

#include "hooks.h"
#include "process.h"

#define DEFAULT_STACK 1024
#define DEFAULT_HEAP (8 * AQ_MIB)
#define ALLOCATOR_PER_THREAD 512

pthread_mutex_t aq_code_lock = PTHREAD_MUTEX_INITIALIZER;
struct aq_context *aq_contexts;
_Atomic(CUfunction) aq_ready_kernels[AQ_READY_KERNELS][AQ_READY_WAYS];
static unsigned kernels_noted;
static const char printf_buffer; /* owns the promises for it */

void aq_note_ready_kernel(CUfunction kernel) {
    _Atomic(CUfunction) *ways = aq_ways_for(kernel);
    unsigned way = 0;
    while (way < AQ_READY_WAYS && ways[way]) way++;
    ways[way < AQ_READY_WAYS ? way : kernels_noted % AQ_READY_WAYS] = kernel;
    kernels_noted++;
}

void aq_forget_ready_kernels(void) {
    for (size_t set = 0; kernels_noted && set < AQ_READY_KERNELS; set++)
        for (int way = 0; way < AQ_READY_WAYS; way++)
            atomic_store_explicit(&aq_ready_kernels[set][way], NULL, memory_order_relaxed);
    kernels_noted = 0;
}

int64_t aq_resident_threads(const struct aq_gpu *gpu) {
    int multiprocessors = 0, threads = 0;
    aq_cuda.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu->device);
    aq_cuda.cuDeviceGetAttribute(&threads, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, gpu->device);
    return (int64_t)multiprocessors * threads;
}

struct aq_context *aq_add_context(struct aq_gpu *gpu, CUcontext handle) {
    struct aq_context *context = malloc(sizeof *context);
    if (!context) return NULL;
    *context = (struct aq_context){.next = aq_contexts, .gpu = gpu, .handle = handle, .stack = DEFAULT_STACK};
    aq_forget_ready_kernels();
    return aq_contexts = context;
}

void aq_remove_context(struct aq_context *context) {
    struct aq_context **place = &aq_contexts;
    while (*place != context) place = &(*place)->next;
    *place = context->next;
    aq_withdraw(context->gpu, context, NULL);
    aq_forget_ready_kernels();
    free(context->loaded.entries);
    free(context);
}

struct aq_context *aq_find_context(const struct aq_gpu *gpu, CUcontext handle) {
    struct aq_context *primary = NULL;
    for (struct aq_context *context = aq_contexts; context; context = context->next) {
        if (context->gpu != gpu) continue;
        if (context->handle == handle) return context;
        if (!context->handle) primary = context;
    }
    return primary;
}

struct aq_context *aq_current_context(void) {
    CUcontext handle = NULL;
    aq_cuda.cuCtxGetCurrent(&handle);
    return handle ? aq_find_context(aq_current_gpu(), handle) : NULL;
}

static bool expect(struct aq_context *context, const void *owner, int64_t bytes) {
    return aq_promise(context->gpu, (struct aq_promise){.context = context, .owner = owner, .bytes = bytes});
}

static int64_t current_limit(CUlimit limit) {
    size_t value = 0;
    aq_cuda.cuCtxGetLimit(&value, limit);
    return aq_round_up(value, 1);
}

/* The driver gives every thread that the card can hold the largest frame so far, and never takes it back. */
bool aq_expect_frame(struct aq_context *context, int64_t frame) {
    if (frame > context->stack) context->stack = aq_max(context->stack, current_limit(CU_LIMIT_STACK_SIZE));
    if (frame <= context->stack) return true;
    int64_t growth = aq_min(frame - context->stack, INT32_MAX) * aq_resident_threads(context->gpu);
    if (!expect(context, &context->stack, growth)) return false;
    context->stack = frame;
    return true;
}

/* The driver may make the heap before we have seen code that uses it, and must not be promised it again then. */
static void watch_for_heap(struct aq_context *context, int64_t bytes) {
    aq_promise(context->gpu, (struct aq_promise){.context = context, .owner = &context->heap, .bytes = bytes, .dormant = true});
}

static bool has_room(struct aq_gpu *gpu, int64_t bytes) {
    if (bytes <= 0) return true;
    if (!aq_reserve(gpu, bytes)) return false;
    aq_commit(gpu, bytes, 0, false);
    return true;
}

/* The allocator comes with the load at hand. Its size is known only for some cards, so NVML gives the charge. */
static int64_t allocator_size(const struct aq_gpu *gpu) {
    return aq_round_up((uint64_t)(aq_resident_threads(gpu) * ALLOCATOR_PER_THREAD + 2 * DEFAULT_HEAP), AQ_BLOCK);
}

bool aq_expect_heap(struct aq_context *context, bool certain) {
    if (context->uses_heap) return true;
    if (context->heap > 0) aq_settle(context->gpu);
    int64_t to_come = aq_withdraw(context->gpu, context, &context->heap);
    bool is_made = context->heap > 0 && !to_come;
    bool fits = !certain || is_made || has_room(context->gpu, to_come + allocator_size(context->gpu));
    if (!(context->uses_heap = fits && expect(context, &context->heap, to_come))) watch_for_heap(context, to_come);
    return context->uses_heap;
}

/* A heap that no code uses yet is not charged, but one that could never fit is refused at once. */
static bool expect_limit(struct aq_context *context, CUlimit limit, int64_t value) {
    if (limit == CU_LIMIT_STACK_SIZE) return aq_expect_frame(context, value);
    if (limit != CU_LIMIT_MALLOC_HEAP_SIZE && limit != CU_LIMIT_PRINTF_FIFO_SIZE) return true;
    int64_t growth = value - current_limit(limit);
    if (limit == CU_LIMIT_PRINTF_FIFO_SIZE) return expect(context, &printf_buffer, growth);
    if (context->uses_heap) return expect(context, &context->heap, growth);
    if (!has_room(context->gpu, growth)) return false;
    watch_for_heap(context, growth);
    return true;
}

/* The driver may have refused the value, rounded it, or been given a lower one than was promised for. */
static void adopt_limit(struct aq_context *context, CUlimit limit, int64_t before, bool changed) {
    int64_t now = current_limit(limit);
    bool void_promises = !changed || now < before;
    if (limit == CU_LIMIT_STACK_SIZE) {
        if (void_promises || now < context->stack) aq_withdraw(context->gpu, context, &context->stack);
        context->stack = now;
    } else if (limit == CU_LIMIT_MALLOC_HEAP_SIZE) {
        context->heap = now - DEFAULT_HEAP;
        int64_t to_come = void_promises ? aq_min(aq_withdraw(context->gpu, context, &context->heap), context->heap) : 0;
        if (context->uses_heap)
            expect(context, &context->heap, changed ? to_come : 0);
        else
            watch_for_heap(context, to_come);
    } else if (limit == CU_LIMIT_PRINTF_FIFO_SIZE && void_promises) {
        aq_withdraw(context->gpu, context, &printf_buffer);
    }
    aq_forget_ready_kernels();
}

CUresult aq_set_context_limit(AQ_REAL(cuCtxSetLimit) real, CUlimit limit, size_t value) {
    struct aq_gpu *gpu = aq_current_gpu();
    if (!gpu) return real(limit, value);
    int64_t before = current_limit(limit);
    pthread_mutex_lock(&aq_code_lock);
    struct aq_context *context = aq_current_context();
    bool fits = !context || expect_limit(context, limit, aq_round_up(value, 1));
    pthread_mutex_unlock(&aq_code_lock);
    if (!fits) return CUDA_ERROR_OUT_OF_MEMORY;

    CUresult status = real(limit, value);
    aq_settle(gpu);
    pthread_mutex_lock(&aq_code_lock);
    if ((context = aq_current_context())) adopt_limit(context, limit, before, status == CUDA_SUCCESS);
    pthread_mutex_unlock(&aq_code_lock);
    return status;
}
