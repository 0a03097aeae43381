// Building graphs. A node can depend only on earlier ones, so a graph's own order is one that works.
#include "driver.h"

void node_set_add(struct node_set *set, const CUgraphNode *nodes, size_t count) {
  for (size_t i = 0; i < count; i++) {
    size_t at = 0;
    while (at < set->count && set->nodes[at] != nodes[i]) at++;
    if (at < set->count) continue;
    set->nodes = resized(set->nodes, ++set->count * sizeof *nodes);
    set->nodes[at] = nodes[i];
  }
}

void node_set_clear(struct node_set *set) {
  free(set->nodes);
  *set = (struct node_set){0};
}

CUgraph graph_new(void) { return object_new(GRAPH, sizeof(struct CUgraph_st), NULL); }

void graph_destroy(CUgraph graph) {
  for (size_t i = 0; i < graph->count; i++) {
    CUgraphNode member = graph->nodes[i];
    if (member->child) graph_destroy(member->child);
    if (member->buffer) graph_memory_release(member->buffer);
    node_set_clear(&member->dependencies);
    object_free(member);
  }
  free(graph->nodes);
  object_free(graph);
}

CUgraphNode graph_add(CUgraph graph, CUgraphNodeType type, const CUgraphNode *dependencies, size_t count) {
  CUgraphNode added = object_new(GRAPH_NODE, sizeof *added, NULL);
  added->graph = graph;
  added->type = type;
  added->index = graph->count++;
  node_set_add(&added->dependencies, dependencies, count);
  graph->nodes = resized(graph->nodes, graph->count * sizeof added);
  return graph->nodes[added->index] = added;
}

bool *graph_leads_to(CUgraph graph, struct node_set set) {
  bool *leads = memset(resized(NULL, graph->count), false, graph->count);
  for (size_t i = 0; i < set.count; i++) leads[set.nodes[i]->index] = true;
  for (size_t i = graph->count; i--;)
    for (size_t j = 0; leads[i] && j < graph->nodes[i]->dependencies.count; j++)
      leads[graph->nodes[i]->dependencies.nodes[j]->index] = true;
  return leads;
}

static bool has_memory_nodes(CUgraph graph) {
  for (size_t i = 0; i < graph->count; i++)
    if (graph->nodes[i]->buffer || (graph->nodes[i]->child && has_memory_nodes(graph->nodes[i]->child))) return true;
  return false;
}

static CUgraph graph_clone(CUgraph graph) {
  CUgraph copy = graph_new();
  for (size_t i = 0; i < graph->count; i++) {
    CUgraphNode original = graph->nodes[i], added = graph_add(copy, original->type, NULL, 0);
    added->work = original->work;
    added->child = original->child ? graph_clone(original->child) : NULL;
    for (size_t j = 0; j < original->dependencies.count; j++)
      node_set_add(&added->dependencies, &copy->nodes[original->dependencies.nodes[j]->index], 1);
  }
  return copy;
}

CUresult cuGraphCreate(CUgraph *result, unsigned flags) {
  ENTER();
  REQUIRE(result && !flags, INVALID_VALUE);
  *result = graph_new();
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER();
  REQUIRE(is_a(GRAPH, graph), INVALID_VALUE);
  graph_destroy(graph);
  return CUDA_SUCCESS;
}

CUresult cuGraphClone(CUgraph *result, CUgraph graph) {
  ENTER();
  REQUIRE(result && is_a(GRAPH, graph), INVALID_VALUE);
  REQUIRE(!has_memory_nodes(graph), NOT_SUPPORTED);
  *result = graph_clone(graph);
  return CUDA_SUCCESS;
}

static CUresult describe_kernel(const CUDA_KERNEL_NODE_PARAMS_v3 *kernel, struct work *work) {
  CUcontext context = kernel->func ? NULL : kernel->ctx;
  TRY(context ? context_check(context) : context_current(&context));
  CUlaunchConfig config = {.gridDimX = kernel->gridDimX,   .gridDimY = kernel->gridDimY,   .gridDimZ = kernel->gridDimZ,
                           .blockDimX = kernel->blockDimX, .blockDimY = kernel->blockDimY, .blockDimZ = kernel->blockDimZ};
  CUfunction function = kernel->func ? kernel->func : (CUfunction)kernel->kern;
  return launch_describe(context, &config, function, kernel->kernelParams, kernel->extra, work);
}

// Fills in the work, buffer or child graph of a node.
static CUresult describe(CUgraphNodeParams *parameters, struct CUgraphNode_st *draft) {
  switch (parameters->type) {
  case CU_GRAPH_NODE_TYPE_EMPTY: return CUDA_SUCCESS;
  case CU_GRAPH_NODE_TYPE_KERNEL: return describe_kernel(&parameters->kernel, &draft->work);
  case CU_GRAPH_NODE_TYPE_MEMSET: {
    const CUDA_MEMSET_NODE_PARAMS_v2 *fill = &parameters->memset;
    TRY(context_check(fill->ctx));
    return fill_describe(fill->ctx->device, fill->dst, fill->pitch, fill->value, fill->elementSize, fill->width,
                         fill->height, &draft->work);
  }
  case CU_GRAPH_NODE_TYPE_HOST:
    REQUIRE(parameters->host.fn, INVALID_VALUE);
    draft->work = (struct work){.kind = CALL_HOST, .host = {.function = parameters->host.fn, .data = parameters->host.userData}};
    return CUDA_SUCCESS;
  case CU_GRAPH_NODE_TYPE_GRAPH:
    REQUIRE(is_a(GRAPH, draft->child = parameters->graph.graph) && draft->child != draft->graph, INVALID_VALUE);
    if (parameters->graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE) return CUDA_SUCCESS;
    REQUIRE(!has_memory_nodes(draft->child), NOT_SUPPORTED);
    draft->child = graph_clone(draft->child);
    return CUDA_SUCCESS;
  case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
    REQUIRE(parameters->alloc.poolProps.location.type == CU_MEM_LOCATION_TYPE_DEVICE, INVALID_VALUE);
    TRY(graph_place_allocation(draft, parameters->alloc.poolProps.location.id, parameters->alloc.bytesize));
    parameters->alloc.dptr = draft->buffer->base;
    return CUDA_SUCCESS;
  case CU_GRAPH_NODE_TYPE_MEM_FREE:
    draft->buffer = buffer_at(parameters->free.dptr);
    REQUIRE(draft->buffer && draft->buffer->kind == GRAPH_OWNED && draft->buffer->base == parameters->free.dptr, INVALID_VALUE);
    draft->buffer->references++;
    return CUDA_SUCCESS;
  default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

CUresult cuGraphAddNode(CUgraphNode *result, CUgraph graph, const CUgraphNode *after, size_t count,
                        CUgraphNodeParams *parameters) {
  ENTER();
  REQUIRE(result && parameters && is_a(GRAPH, graph) && (after || !count), INVALID_VALUE);
  for (size_t i = 0; i < count; i++) REQUIRE(is_a(GRAPH_NODE, after[i]) && after[i]->graph == graph, INVALID_VALUE);
  struct CUgraphNode_st draft = {.graph = graph, .dependencies = {(CUgraphNode *)after, count}};
  TRY(describe(parameters, &draft));
  CUgraphNode added = *result = graph_add(graph, parameters->type, after, count);
  added->work = draft.work;
  added->buffer = draft.buffer;
  added->size = draft.size;
  added->child = draft.child;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddNode_v2(CUgraphNode *result, CUgraph graph, const CUgraphNode *after,
                           UNUSED const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *parameters) {
  return cuGraphAddNode(result, graph, after, count, parameters);
}

#define PLACE CUgraphNode *result, CUgraph graph, const CUgraphNode *after, size_t count
#define ADD_NODE(kind, ...) \
  cuGraphAddNode(result, graph, after, count, &(CUgraphNodeParams){.type = CU_GRAPH_NODE_TYPE_##kind, __VA_ARGS__})

CUresult cuGraphAddEmptyNode(PLACE) { return ADD_NODE(EMPTY); }
CUresult cuGraphAddChildGraphNode(PLACE, CUgraph child) { return ADD_NODE(GRAPH, .graph = {.graph = child}); }
CUresult cuGraphAddMemFreeNode(PLACE, CUdeviceptr address) { return ADD_NODE(MEM_FREE, .free = {address}); }

CUresult cuGraphAddHostNode(PLACE, const CUDA_HOST_NODE_PARAMS *host) {
  REQUIRE(host, INVALID_VALUE);
  return ADD_NODE(HOST, .host = {.fn = host->fn, .userData = host->userData});
}

CUresult cuGraphAddMemsetNode(PLACE, const CUDA_MEMSET_NODE_PARAMS *fill, CUcontext context) {
  REQUIRE(fill, INVALID_VALUE);
  return ADD_NODE(MEMSET, .memset = {fill->dst, fill->pitch, fill->value, fill->elementSize, fill->width, fill->height, context});
}

CUresult cuGraphAddKernelNode_v2(PLACE, const CUDA_KERNEL_NODE_PARAMS *kernel) {
  CUgraphNodeParams parameters = {.type = CU_GRAPH_NODE_TYPE_KERNEL};
  REQUIRE(kernel, INVALID_VALUE);
  // The later version of the parameters begins with the fields of the earlier.
  memcpy(&parameters.kernel, kernel, sizeof *kernel);
  return cuGraphAddNode(result, graph, after, count, &parameters);
}

CUresult cuGraphAddMemAllocNode(PLACE, CUDA_MEM_ALLOC_NODE_PARAMS *allocation) {
  REQUIRE(allocation, INVALID_VALUE);
  CUgraphNodeParams parameters = {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC,
                                  .alloc = {.poolProps = allocation->poolProps, .bytesize = allocation->bytesize}};
  TRY(cuGraphAddNode(result, graph, after, count, &parameters));
  allocation->dptr = parameters.alloc.dptr;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
  ENTER();
  REQUIRE(is_a(GRAPH, graph) && count, INVALID_VALUE);
  for (size_t i = 0; nodes && i < *count; i++) nodes[i] = i < graph->count ? graph->nodes[i] : NULL;
  *count = nodes ? MIN(*count, graph->count) : graph->count;
  return CUDA_SUCCESS;
}

CUresult cuGraphNodeGetType(CUgraphNode member, CUgraphNodeType *type) {
  ENTER();
  REQUIRE(is_a(GRAPH_NODE, member) && type, INVALID_VALUE);
  *type = member->type;
  return CUDA_SUCCESS;
}

#define ENTER_NODE(kind) \
  ENTER(); \
  REQUIRE(result && is_a(GRAPH_NODE, member) && member->type == CU_GRAPH_NODE_TYPE_##kind, INVALID_VALUE)

CUresult cuGraphChildGraphNodeGetGraph(CUgraphNode member, CUgraph *result) {
  ENTER_NODE(GRAPH);
  *result = member->child;
  return CUDA_SUCCESS;
}

CUresult cuGraphMemAllocNodeGetParams(CUgraphNode member, CUDA_MEM_ALLOC_NODE_PARAMS *result) {
  ENTER_NODE(MEM_ALLOC);
  *result = (CUDA_MEM_ALLOC_NODE_PARAMS){.bytesize = member->size, .dptr = member->buffer->base};
  result->poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  result->poolProps.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  result->poolProps.location.id = member->buffer->device;
  return CUDA_SUCCESS;
}

CUresult cuGraphMemFreeNodeGetParams(CUgraphNode member, CUdeviceptr *result) {
  ENTER_NODE(MEM_FREE);
  *result = member->buffer->base;
  return CUDA_SUCCESS;
}
