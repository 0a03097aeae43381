/* The live contexts, and the scratch memory that each keeps for its kernels: stacks, the heap and printf's buffer. */
#pragma once

#include "table.h"
#include "tenant.h"

/* Guards every context's record and the records of loaded code. Never held while the driver may wait for the GPU. */
extern pthread_mutex_t aq_code_lock;

struct aq_context {
    struct aq_context *next;
    struct aq_gpu *gpu;
    CUcontext handle;       /* NULL for the primary context, on which green contexts draw too */
    int64_t stack;          /* bytes for each thread, held or promised */
    int64_t heap;           /* by how much the program has raised it */
    bool uses_heap;         /* the driver makes no heap until it loads code that calls malloc */
    struct aq_table loaded; /* the code that has been charged here, see code.c */
};

int64_t aq_resident_threads(const struct aq_gpu *gpu);

/* The rest need the lock. */
extern struct aq_context *aq_contexts;

struct aq_context *aq_add_context(struct aq_gpu *gpu, CUcontext handle);
void aq_remove_context(struct aq_context *context);
/* The GPU's primary context, unless the handle is another's. NULL if there is none. */
struct aq_context *aq_find_context(const struct aq_gpu *gpu, CUcontext handle);
struct aq_context *aq_current_context(void);

/* These promise what the driver will take. False is a refusal. The first is for the current context. */
bool aq_expect_frame(struct aq_context *context, int64_t frame);
/* For code that is about to load and may call malloc, or is `certain` to. */
bool aq_expect_heap(struct aq_context *context, bool certain);

/* Kernels whose launch takes no memory, by handle. Read without the lock. */
enum { AQ_READY_KERNELS = 1024, AQ_READY_WAYS = 4 };
AQ_HOT _Atomic(CUfunction) aq_ready_kernels[AQ_READY_KERNELS][AQ_READY_WAYS];

static inline _Atomic(CUfunction) *aq_ways_for(CUfunction kernel) {
    return aq_ready_kernels[aq_spread((uintptr_t)kernel, AQ_READY_KERNELS)];
}

static inline bool aq_kernel_is_ready(CUfunction kernel) {
    _Atomic(CUfunction) *ways = aq_ways_for(kernel);
    for (int way = 0; way < AQ_READY_WAYS; way++)
        if (atomic_load_explicit(&ways[way], memory_order_relaxed) == kernel) return true;
    return false;
}

void aq_note_ready_kernel(CUfunction kernel);
/* For when a handle may come to mean another kernel, or a kernel to need more. */
void aq_forget_ready_kernels(void);
