/* The copy with doors: when it is built, how far apart its doors are, and what it is charged. */
#include <stdlib.h>

#include "memory/ledger.h"
#include "process.h"
#include "queuing.h"
#include "shadow.h"

/* A door in a graph stops the GPU for a few microseconds, so these are further apart than a stream's. */
#define DOOR_SPACING (400 * AQ_US)
/* What a step is taken to cost until the gate has timed the graph. */
#define UNKNOWN_STEP_COST (25 * AQ_US)
/* A guess at what the driver takes for a node, which NVML's figure corrects. */
#define BYTES_PER_NODE 8192
/* Each build that is not the first makes the next wait twice as long. */
#define SHORTEST_PAUSE (50 * AQ_MS)
#define LONGEST_PAUSE (10 * AQ_SECOND)

_Atomic int aq_copy_count;
__thread bool aq_building_copy;

void aq_drop_copy(struct aq_shadow *shadow) {
    struct aq_copy *copy = &shadow->copy;
    if (!copy->exec) return;
    aq_cuda.cuGraphExecDestroy(copy->exec);
    aq_cuda.cuGraphDestroy(copy->graph);
    aq_commit(shadow->gpu, 0, -atomic_exchange(&copy->bytes, 0), false);
    copy->exec = NULL;
    copy->graph = NULL;
    aq_copy_count--;
    if (shadow->last_launch.what == AQ_COPY) shadow->last_launch.what = AQ_EARLIER_COPY;
}

void aq_drop_clones(struct aq_shadow *shadow) {
    aq_settle_loan(shadow, false);
    aq_drop_copy(shadow);
    if (shadow->current && shadow->current != shadow->first) aq_cuda.cuGraphDestroy(shadow->current);
    if (shadow->first) aq_cuda.cuGraphDestroy(shadow->first);
    shadow->first = shadow->current = NULL;
    /* An update leaves nodes disabled, and we could no longer tell which. */
    shadow->forsaken |= shadow->disabled.count > 0;
    free(shadow->pairs.entries);
    free(shadow->disabled.entries);
    shadow->pairs = shadow->disabled = (struct aq_table){0};
}

void aq_forsake(struct aq_shadow *shadow) {
    aq_drop_clones(shadow);
    shadow->forsaken = true;
}

void aq_put_off_copy(struct aq_shadow *shadow) {
    shadow->build_pause = aq_clamp(2 * shadow->build_pause, SHORTEST_PAUSE, LONGEST_PAUSE);
    shadow->next_build_at = aq_now() + shadow->build_pause;
}

/* NULL on failure. */
static CUgraph clone_with_doors(struct aq_shadow *shadow, struct aq_doors *doors) {
    CUgraph graph;
    CUdeviceptr door = aq_door_of(shadow);
    if (!door || aq_cuda.cuGraphClone(&graph, shadow->current) != CUDA_SUCCESS) return NULL;
    if (aq_splice_doors(graph, shadow->context, door, doors)) return graph;
    aq_cuda.cuGraphDestroy(graph);
    return NULL;
}

static bool disable_nodes(struct aq_shadow *shadow) {
    for (size_t i = 0; i < shadow->disabled.capacity; i++) {
        CUgraphNode node = (CUgraphNode)shadow->disabled.entries[i].key;
        if (!node) continue;
        node = aq_node_in(shadow, shadow->copy.graph, node);
        if (!node || aq_cuda.cuGraphNodeSetEnabled(shadow->copy.exec, node, false) != CUDA_SUCCESS) return false;
    }
    return true;
}

static bool instantiate(struct aq_shadow *shadow, struct aq_doors doors, int64_t bytes) {
    struct aq_copy *copy = &shadow->copy;
    CUgraph graph = clone_with_doors(shadow, &doors);
    if (!graph) return false;
    CUgraphExec exec;
    if (!doors.count || aq_cuda.cuGraphInstantiateWithFlags(&exec, graph, shadow->flags) != CUDA_SUCCESS) {
        aq_cuda.cuGraphDestroy(graph);
        return false;
    }
    copy->exec = exec;
    copy->graph = graph;
    copy->stale = false;
    copy->doors = doors;
    copy->bytes = bytes;
    aq_copy_count++;
    return true;
}

static bool build(struct aq_shadow *shadow, int64_t stride) {
    int64_t bytes = (shadow->extent.steps + shadow->extent.steps / stride) * BYTES_PER_NODE;
    int64_t reserved = aq_round_up((uint64_t)bytes, AQ_BLOCK);
    aq_building_copy = true;
    bool fits = aq_try_reserve(shadow->gpu, reserved);
    aq_building_copy = false;
    if (!fits) return false;
    bool built = instantiate(shadow, (struct aq_doors){.stride = stride}, bytes);
    aq_commit(shadow->gpu, reserved, built ? bytes : 0, false);
    aq_note_possible_growth();
    return built && disable_nodes(shadow);
}

/* Much quicker than building it again. Which nodes stay disabled would depend on how the driver pairs them. */
static bool refresh(struct aq_shadow *shadow) {
    struct aq_copy *copy = &shadow->copy;
    if (!aq_cuda.cuGraphExecUpdate_v2 || shadow->disabled.count) return false;
    CUgraph graph = clone_with_doors(shadow, &(struct aq_doors){.stride = copy->doors.stride});
    if (!graph) return false;
    copy->stale = aq_cuda.cuGraphExecUpdate_v2(copy->exec, graph, &(CUgraphExecUpdateResultInfo){0}) != CUDA_SUCCESS;
    aq_cuda.cuGraphDestroy(graph);
    return !copy->stale;
}

/* The gate times whole graphs, so the steps of the longest path are taken to share that time evenly. */
static int64_t wanted_stride(const struct aq_shadow *shadow) {
    if (!shadow->cost) return DOOR_SPACING / UNKNOWN_STEP_COST;
    return aq_max((DOOR_SPACING * shadow->extent.depth + shadow->cost / 2) / shadow->cost, 1);
}

void aq_fit_copy(struct aq_shadow *shadow) {
    struct aq_copy *copy = &shadow->copy;
    aq_settle_loan(shadow, true);
    if (shadow->current && !shadow->extent.steps &&
        !(aq_measure_graph(shadow->current, &shadow->extent) && shadow->extent.steps))
        aq_forsake(shadow);
    if (!shadow->current) return;

    int64_t stride = wanted_stride(shadow);
    bool misfit = 2 * stride > 3 * copy->doors.stride || 3 * stride < 2 * copy->doors.stride;
    bool builds = (!copy->exec || misfit) && aq_now() >= shadow->next_build_at;
    bool changes = copy->exec ? builds || copy->stale : builds && stride < shadow->extent.depth;
    if (!changes || aq_another_is_stuck()) return;
    if (builds && copy->exec) aq_put_off_copy(shadow);
    if (!builds && refresh(shadow)) return;
    aq_drop_copy(shadow);
    if (stride >= shadow->extent.depth || build(shadow, stride)) return;
    aq_drop_copy(shadow);
    aq_put_off_copy(shadow);
}

int64_t aq_cost_with_doors(const struct aq_shadow *shadow, bool as_copy) {
    /* The gate's own door, in front of it, is enough for a short graph. */
    if (shadow->cost <= 2 * DOOR_SPACING) return shadow->cost;
    return as_copy ? shadow->cost - shadow->cost * shadow->copy.doors.steps_out_of_reach / shadow->extent.steps : 0;
}
