/* Doors in graphs. Below a higher priority, a copy of the program's graph with doors in it is launched in
 * place of the program's own. The program's calls always reach its own graphs first, and give it their
 * result. Wherever the copy might differ from those, it is given up. */
#pragma once

#include "driver.h"

struct aq_gpu;

/* shadows.c */
CUresult aq_shadow_graph(CUresult status, const CUgraphExec *exec, CUgraph graph, uint64_t flags);
CUresult aq_destroy_shadowed(AQ_REAL(cuGraphExecDestroy) real, CUgraphExec exec);
/* Frees the memory that copies take, for an allocation that would otherwise be refused. */
void aq_drop_copies(struct aq_gpu *gpu);
void aq_graphs_lose_contexts(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);

/* loans.c */
CUresult aq_note_new_graph(CUresult status, const CUgraph *graph);
/* Before the program changes any graph, before it changes this one and no other, and before the driver copies this one. */
void aq_end_loans(void);
void aq_end_loans_to_change(CUgraph graph);
void aq_end_loan(CUgraph graph);
/* True if the graph that the program is destroying has become ours. */
bool aq_take_over(CUgraph graph);

/* launches.c */
/* Gets the copy ready, outside the gate. If true, the launch has to go through aq_launch_graph. */
bool aq_plan_graph(CUgraphExec exec, CUstream stream, bool *has_doors);
CUresult aq_launch_graph(CUgraphExec exec, CUstream stream);
/* For an upload, which the driver puts behind the graph's earlier launches. */
void aq_follow_copies(CUgraphExec exec, CUstream stream);

/* updates.c: each follows the program's call, and returns its status. */
CUresult aq_follow_update(CUresult status, CUgraphExec exec, CUgraph graph);
CUresult aq_follow_child(CUresult status, CUgraphExec exec, CUgraphNode node, CUgraph child);
CUresult aq_follow_node(CUresult status, CUgraphExec exec, CUgraphNode node, CUgraphNodeParams *parameters);
CUresult aq_follow_enabling(CUresult status, CUgraphExec exec, CUgraphNode node, bool enabled);
CUresult aq_note_user_object(CUresult status);
/* A function that is newer than our headers has no hook, and could change a graph unseen. */
CUresult aq_note_graph_lookup(CUresult status, const char *name, int version);

/* Where a change to one of the program's nodes has to be repeated. */
struct aq_change {
    struct aq_shadow *shadow;
    CUstreamCaptureMode mode;
    CUgraphNode node; /* in our clone; NULL if it cannot be found */
    CUgraphExec copy; /* NULL unless there is one, and the node is known in it */
    CUgraphNode node_in_copy;
};

/* False if there is nothing to repeat. `context` is the one that the call names, if any. */
bool aq_begin_change(struct aq_change *change, CUgraphExec exec, CUgraphNode node, CUcontext context);
void aq_end_change(const struct aq_change *change, bool made_in_clone, bool made_in_copy);

/* Repeats `in_exec(exec, node, value, ...)`, which gave `status`. `in_graph` does the same to a graph. */
#define AQ_FOLLOW(status, in_exec, in_graph, context, exec, node, value, ...)                                \
    ({                                                                                                       \
        CUresult given = status;                                                                             \
        struct aq_change change;                                                                             \
        if (given == CUDA_SUCCESS && aq_begin_change(&change, exec, node, context))                          \
            aq_end_change(&change, change.node && in_graph && in_graph(change.node, value) == CUDA_SUCCESS,  \
                          change.copy &&                                                                     \
                              in_exec(change.copy, change.node_in_copy, value, ##__VA_ARGS__) == CUDA_SUCCESS); \
        given;                                                                                               \
    })
