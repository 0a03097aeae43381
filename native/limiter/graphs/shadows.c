/* The life of shadows: from instantiation until the graph is destroyed or its context ends. */
#include <stdlib.h>

#include "memory/ledger.h"
#include "process.h"
#include "shadow.h"

/* A graph that the device can launch, or with a flag that we do not know, gets no copy. */
#define FLAGS_OF_COPIES (CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* never held across a call into the driver */
static struct aq_table shadows;                          /* `owner` is the shadow */
_Atomic int aq_shadow_count;

static struct aq_shadow *shadow_in(const struct aq_entry *entry) {
    return entry && entry->key ? (struct aq_shadow *)entry->owner : NULL;
}

struct aq_shadow *aq_lock_shadow(CUgraphExec exec) {
    if (!aq_shadow_count || !exec || !aq_limiting()) return NULL;
    aq_lock_eagerly(&lock);
    struct aq_shadow *shadow = shadow_in(aq_table_find(&shadows, (uintptr_t)exec));
    pthread_mutex_unlock(&lock);
    if (!shadow || shadow->orphaned) return NULL;
    pthread_mutex_lock(&shadow->lock);
    return shadow;
}

static struct aq_shadow *take_out(CUgraphExec exec) {
    if (!aq_shadow_count || !exec || !aq_limiting()) return NULL;
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_find(&shadows, (uintptr_t)exec);
    struct aq_shadow *shadow = shadow_in(entry);
    if (entry) aq_table_remove(&shadows, entry);
    aq_shadow_count = (int)shadows.count;
    pthread_mutex_unlock(&lock);
    return shadow;
}

/* Without `graphs_exist`, the driver has already ended the program's graph, and so ours. */
static void discard(struct aq_shadow *shadow, bool graphs_exist) {
    if (!shadow) return;
    pthread_mutex_lock(&shadow->lock); /* aq_drop_copies may still be at work on it */
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_settle_loan(shadow, false);
    if (graphs_exist) aq_drop_clones(shadow);
    if (graphs_exist && shadow->mark && !shadow->orphaned) aq_cuda.cuEventDestroy_v2(shadow->mark);
    aq_restore_capture(mode);
    aq_copy_count -= shadow->copy.exec != NULL;
    pthread_mutex_unlock(&shadow->lock);
    free(shadow->pairs.entries);
    free(shadow->disabled.entries);
    free(shadow);
}

static struct aq_shadow *create(struct aq_gpu *gpu, CUgraph graph, uint64_t flags) {
    struct aq_shadow *shadow = calloc(1, sizeof *shadow);
    if (!shadow) return NULL;
    shadow->gpu = gpu;
    shadow->flags = flags & ~(uint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD;
    aq_cuda.cuCtxGetCurrent(&shadow->context);
    shadow->forsaken = shadow->flags & ~(uint64_t)FLAGS_OF_COPIES || !aq_cuda.cuGraphAddBatchMemOpNode;
    if (shadow->forsaken || aq_borrow(shadow, graph)) return shadow;
    CUstreamCaptureMode mode = aq_relax_capture();
    CUgraph clone;
    shadow->forsaken = aq_cuda.cuGraphClone(&clone, graph) != CUDA_SUCCESS;
    aq_restore_capture(mode);
    if (!shadow->forsaken) shadow->first = shadow->current = clone;
    return shadow;
}

CUresult aq_shadow_graph(CUresult status, const CUgraphExec *exec, CUgraph graph, uint64_t flags) {
    if (status != CUDA_SUCCESS) return status;
    discard(take_out(*exec), false);
    struct aq_gpu *gpu = aq_current_gpu();
    struct aq_shadow *shadow = gpu ? create(gpu, graph, flags) : NULL;
    if (!shadow) return status;
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_add(&shadows, (uintptr_t)*exec);
    if (entry) entry->owner = (uintptr_t)shadow;
    aq_shadow_count = (int)shadows.count;
    pthread_mutex_unlock(&lock);
    if (!entry) discard(shadow, true);
    return status;
}

CUresult aq_destroy_shadowed(AQ_REAL(cuGraphExecDestroy) real, CUgraphExec exec) {
    /* Taken out first, because another thread can be given the same handle the moment it is free. */
    struct aq_shadow *shadow = take_out(exec);
    CUresult status = real(exec);
    discard(shadow, status == CUDA_SUCCESS);
    return status;
}

/* The next one from `*place` on that has a copy and is not in use. */
static struct aq_shadow *lock_next_with_copy(struct aq_gpu *gpu, size_t *place) {
    struct aq_shadow *found = NULL;
    pthread_mutex_lock(&lock);
    while (!found && *place < shadows.capacity) {
        struct aq_shadow *shadow = shadow_in(&shadows.entries[(*place)++]);
        if (shadow && shadow->gpu == gpu && shadow->copy.bytes && pthread_mutex_trylock(&shadow->lock) == 0) found = shadow;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

void aq_drop_copies(struct aq_gpu *gpu) {
    if (!aq_copy_count || aq_building_copy) return;
    size_t place = 0;
    for (struct aq_shadow *shadow; (shadow = lock_next_with_copy(gpu, &place));) {
        aq_drop_copy(shadow);
        aq_put_off_copy(shadow);
        pthread_mutex_unlock(&shadow->lock);
    }
}

void aq_graphs_lose_contexts(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < shadows.capacity; i++) {
        struct aq_shadow *shadow = shadow_in(&shadows.entries[i]);
        if (!shadow || shadow->gpu != gpu || !has_ended(shadow->context, ended)) continue;
        shadow->orphaned = true;
        aq_commit(gpu, 0, -atomic_exchange(&shadow->copy.bytes, 0), false);
    }
    pthread_mutex_unlock(&lock);
}
