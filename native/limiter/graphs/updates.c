/* Repeats the program's changes to an executable graph in our clone, and in the copy if there is one. */
#include <stdlib.h>
#include <string.h>

#include "outline.h"
#include "process.h"
#include "shadow.h"

atomic_bool aq_graphs_may_change_unseen;
/* Every clone holds its graph's user objects. Once there are any, none may outlive what it stands for. */
static atomic_bool has_user_objects;

CUresult aq_note_user_object(CUresult status) {
    has_user_objects = true;
    return status;
}

CUresult aq_note_graph_lookup(CUresult status, const char *name, int version) {
    if (status == CUDA_SUCCESS && version > CUDA_VERSION && strstr(name, "Graph") && !strstr(name, "Graphics") &&
        !strstr(name, "Get"))
        aq_graphs_may_change_unseen = true;
    return status;
}

static CUgraphNode node_in_first(const struct aq_shadow *shadow, CUgraphNode node) {
    return shadow->first ? aq_find_in_clone(shadow->first, node) : NULL;
}

static bool lock_for_change(struct aq_change *change, CUgraphExec exec) {
    *change = (struct aq_change){.shadow = aq_lock_shadow(exec)};
    if (!change->shadow) return false;
    change->mode = aq_relax_capture();
    /* A server may change its graph for every token, and needs a copy only if its priority is lowered. */
    if (change->shadow->gpu->priority == AQ_PRIORITY_HIGH) aq_forsake(change->shadow);
    aq_settle_loan(change->shadow, true);
    return true;
}

static void unlock(const struct aq_change *change) {
    aq_restore_capture(change->mode);
    pthread_mutex_unlock(&change->shadow->lock);
}

bool aq_begin_change(struct aq_change *change, CUgraphExec exec, CUgraphNode node, CUcontext context) {
    if (!lock_for_change(change, exec)) return false;
    struct aq_shadow *shadow = change->shadow;
    /* The calls that change a graph take no context, and use the current one. */
    CUcontext current = NULL;
    if (context) aq_cuda.cuCtxGetCurrent(&current);
    if (context == current) change->node = aq_node_in_current(shadow, node_in_first(shadow, node));
    if (change->node && shadow->copy.exec && !shadow->copy.stale && shadow->current == shadow->first)
        change->node_in_copy = aq_find_in_clone(shadow->copy.graph, change->node);
    if (change->node_in_copy) change->copy = shadow->copy.exec;
    return true;
}

void aq_end_change(const struct aq_change *change, bool made_in_clone, bool made_in_copy) {
    if (!made_in_clone) aq_drop_clones(change->shadow);
    change->shadow->copy.stale |= !made_in_copy;
    unlock(change);
}

CUresult aq_follow_child(CUresult status, CUgraphExec exec, CUgraphNode node, CUgraph child) {
    struct aq_change change;
    if (status != CUDA_SUCCESS || !aq_begin_change(&change, exec, node, NULL)) return status;
    if (has_user_objects) aq_drop_copy(change.shadow);
    /* This replaces the child's nodes, among which some may be disabled. */
    bool made = change.node && !change.shadow->disabled.count && aq_cuda.cuGraphNodeSetParams &&
                aq_cuda.cuGraphNodeSetParams(change.node, &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_GRAPH,
                                                                               .graph.graph = child}) == CUDA_SUCCESS;
    aq_end_change(&change, made, false);
    return status;
}

CUresult aq_follow_node(CUresult status, CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *parameters) {
    if (status == CUDA_SUCCESS && parameters->type == CU_GRAPH_NODE_TYPE_GRAPH)
        return aq_follow_child(status, exec, node, parameters->graph.graph);
    return AQ_FOLLOW(status, aq_cuda.cuGraphExecNodeSetParams, aq_cuda.cuGraphNodeSetParams, NULL, exec, node, parameters);
}

static bool note_enabled(struct aq_shadow *shadow, CUgraphNode in_first, bool enabled) {
    if (!enabled) return aq_table_add(&shadow->disabled, (uintptr_t)in_first);
    struct aq_entry *entry = aq_table_find(&shadow->disabled, (uintptr_t)in_first);
    if (entry) aq_table_remove(&shadow->disabled, entry);
    return true;
}

/* Only an executable graph knows which nodes are enabled, so no clone can keep that for us. */
CUresult aq_follow_enabling(CUresult status, CUgraphExec exec, CUgraphNode node, bool enabled) {
    struct aq_change change;
    if (status != CUDA_SUCCESS || !aq_begin_change(&change, exec, node, NULL)) return status;
    struct aq_shadow *shadow = change.shadow;
    if (!change.node || !note_enabled(shadow, node_in_first(shadow, node), enabled)) aq_forsake(shadow);
    if (!shadow->copy.exec || !change.copy ||
        aq_cuda.cuGraphNodeSetEnabled(change.copy, change.node_in_copy, enabled) != CUDA_SUCCESS)
        aq_drop_copy(shadow);
    unlock(&change);
    return status;
}

CUresult aq_follow_update(CUresult status, CUgraphExec exec, CUgraph graph) {
    struct aq_change change;
    if (status != CUDA_SUCCESS || !lock_for_change(&change, exec)) return status;
    struct aq_shadow *shadow = change.shadow;
    if (has_user_objects) aq_drop_clones(shadow);
    CUgraph clone;
    if (shadow->forsaken || aq_cuda.cuGraphClone(&clone, graph) != CUDA_SUCCESS) {
        aq_drop_clones(shadow);
    } else {
        if (shadow->current != shadow->first) aq_cuda.cuGraphDestroy(shadow->current);
        shadow->current = clone;
        shadow->copy.stale = true;
        free(shadow->pairs.entries);
        shadow->pairs = (struct aq_table){0};
    }
    unlock(&change);
    return status;
}
