// Stream capture, and the calls that ruin one.
#include "driver.h"

struct capture {
  struct object object;
  uint64_t id, thread;
  CUstreamCaptureMode mode;
  CUstream origin;
  CUgraph graph;
  bool invalidated;
};

static __thread CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult capture_refuse(CUstream stream, CUresult error) {
  stream->capture->invalidated = true;
  return error;
}

static struct capture *capture_of(CUevent event) {
  EACH(struct capture *, capture, CAPTURE) if (capture->id == event->capture_id) return capture;
  return NULL;
}

CUresult capture_refuse_event(CUevent event) {
  struct capture *capture = capture_of(event);
  REQUIRE(capture, INVALID_VALUE);
  capture->invalidated = true;
  return CUDA_ERROR_CAPTURED_EVENT;
}

CUresult capture_check_unsafe_call(void) {
  CUresult result = CUDA_SUCCESS;
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return result;
  EACH(struct capture *, capture, CAPTURE) {
    bool forbids = capture->thread == thread_number()
                       ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                       : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (!forbids) continue;
    capture->invalidated = true;
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return result;
}

// No capture mode allows this.
CUresult capture_check_context_wait(CUcontext context) {
  CUresult result = CUDA_SUCCESS;
  EACH(struct capture *, capture, CAPTURE)
    if (capture->object.context == context) result = capture_refuse(capture->origin, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return result;
}

// The legacy stream would have to wait for a blocking stream that is capturing.
static CUstream captured_behind_legacy(CUstream stream) {
  CUcontext context = stream->object.context;
  if (stream != context->legacy_stream || !object_first(CAPTURE)) return NULL;
  EACH(CUstream, other, STREAM)
    if (other->capture && other->object.context == context && !(other->flags & CU_STREAM_NON_BLOCKING)) return other;
  return NULL;
}

CUresult capture_check_legacy_use(CUstream stream) {
  CUstream other = captured_behind_legacy(stream);
  return other ? capture_refuse(other, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

CUresult capture_node(CUstream stream, CUgraphNodeType type, CUgraphNode *result) {
  REQUIRE(!stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
  *result = graph_add(stream->capture->graph, type, stream->frontier.nodes, stream->frontier.count);
  node_set_clear(&stream->frontier);
  node_set_add(&stream->frontier, result, 1);
  return CUDA_SUCCESS;
}

CUresult capture_work(CUstream stream, const struct work *work) {
  static const CUgraphNodeType types[] = {
      [RUN_KERNEL] = CU_GRAPH_NODE_TYPE_KERNEL,       [COPY] = CU_GRAPH_NODE_TYPE_MEMCPY,
      [FILL] = CU_GRAPH_NODE_TYPE_MEMSET,             [CALL_HOST] = CU_GRAPH_NODE_TYPE_HOST,
      [RECORD] = CU_GRAPH_NODE_TYPE_EVENT_RECORD,     [WAIT_FOR_VALUE] = CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
      [WRITE_VALUE] = CU_GRAPH_NODE_TYPE_BATCH_MEM_OP,
  };
  CUgraphNode graph_node;
  TRY(capture_node(stream, types[work->kind], &graph_node));
  graph_node->work = *work;
  return CUDA_SUCCESS;
}

CUresult capture_record(CUstream stream, CUevent event) {
  REQUIRE(!stream->capture->invalidated, STREAM_CAPTURE_INVALIDATED);
  event->capture_id = stream->capture->id;
  node_set_clear(&event->frontier);
  node_set_add(&event->frontier, stream->frontier.nodes, stream->frontier.count);
  return CUDA_SUCCESS;
}

// Waiting for a captured event draws a stream into the capture.
CUresult capture_wait(CUstream stream, CUevent event) {
  if (!event->capture_id)
    return event->position.stream ? capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_ISOLATION) : CUDA_SUCCESS;
  struct capture *capture = capture_of(event);
  REQUIRE(capture, INVALID_VALUE);
  REQUIRE(!capture->invalidated, STREAM_CAPTURE_INVALIDATED);
  if (stream == stream->object.context->legacy_stream)
    return capture_refuse(capture->origin, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (stream->capture && stream->capture != capture) {
    capture->invalidated = true;
    return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  }
  stream->capture = capture;
  node_set_add(&stream->frontier, event->frontier.nodes, event->frontier.count);
  return CUDA_SUCCESS;
}

static void leave_capture(CUstream stream) {
  stream->capture = NULL;
  node_set_clear(&stream->frontier);
}

static void close_capture(struct capture *capture) {
  EACH(CUstream, stream, STREAM) if (stream->capture == capture) leave_capture(stream);
  if (capture->graph) graph_destroy(capture->graph);
  object_free(capture);
}

void capture_abandon(CUstream stream) {
  if (stream->capture && stream->capture->origin == stream) close_capture(stream->capture);
  else leave_capture(stream);
}

// Whether every node leads to the end of the stream that began the capture.
static bool is_joined(const struct capture *capture) {
  bool *reached = graph_leads_to(capture->graph, capture->origin->frontier);
  bool joined = !memchr(reached, false, capture->graph->count);
  free(reached);
  return joined;
}

WITH_PER_THREAD_TWIN(cuStreamBeginCapture_v2, _ptsz, (CUstream handle, CUstreamCaptureMode mode), handle, mode) {
  static uint64_t captures;
  ENTER_STREAM(handle);
  REQUIRE((unsigned)mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
  REQUIRE(stream != stream->object.context->legacy_stream, STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(!stream->capture, ILLEGAL_STATE);
  struct capture *capture = stream->capture = object_new(CAPTURE, sizeof *capture, stream->object.context);
  capture->id = ++captures;
  capture->thread = thread_number();
  capture->mode = mode;
  capture->origin = stream;
  capture->graph = graph_new();
  return CUDA_SUCCESS;
}

WITH_PER_THREAD_TWIN(cuStreamBeginCapture, _ptsz, (CUstream handle), handle) {
  return cuStreamBeginCapture_v2_body(default_stream, handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

WITH_PER_THREAD_TWIN(cuStreamEndCapture, _ptsz, (CUstream handle, CUgraph *result), handle, result) {
  ENTER_STREAM(handle);
  struct capture *capture = stream->capture;
  if (result) *result = NULL;
  REQUIRE(capture, ILLEGAL_STATE);
  if (capture->origin != stream) return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  CUresult status = CUDA_SUCCESS;
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != thread_number())
    status = CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  else if (capture->invalidated) status = CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  else if (!is_joined(capture)) status = CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  if (result && !status) {
    *result = capture->graph;
    capture->graph = NULL;
  }
  close_capture(capture);
  return status;
}

WITH_PER_THREAD_TWIN(cuStreamGetCaptureInfo_v3, _ptsz,
                     (CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                      const CUgraphNode **dependencies, const CUgraphEdgeData **edges, size_t *count),
                     handle, status, id, graph, dependencies, edges, count) {
  ENTER_STREAM(handle);
  REQUIRE(status, INVALID_VALUE);
  REQUIRE(!captured_behind_legacy(stream), STREAM_CAPTURE_IMPLICIT);
  struct capture *capture = stream->capture;
  *status = !capture ? CU_STREAM_CAPTURE_STATUS_NONE
            : capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
  if (id) *id = capture->id;
  if (graph) *graph = capture->graph;
  if (dependencies) *dependencies = stream->frontier.nodes;
  if (edges) *edges = NULL;
  if (count) *count = stream->frontier.count;
  return CUDA_SUCCESS;
}

WITH_PER_THREAD_TWIN(cuStreamGetCaptureInfo_v2, _ptsz,
                     (CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                      const CUgraphNode **dependencies, size_t *count),
                     handle, status, id, graph, dependencies, count) {
  return cuStreamGetCaptureInfo_v3_body(default_stream, handle, status, id, graph, dependencies, NULL, count);
}

WITH_PER_THREAD_TWIN(cuStreamIsCapturing, _ptsz, (CUstream handle, CUstreamCaptureStatus *status), handle, status) {
  return cuStreamGetCaptureInfo_v3_body(default_stream, handle, status, NULL, NULL, NULL, NULL, NULL);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  ENTER();
  REQUIRE(mode && (unsigned)*mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
  CUstreamCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return CUDA_SUCCESS;
}
