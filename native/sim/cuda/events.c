#include "driver.h"

CUresult cuEventCreate(CUevent *result, unsigned flags) {
  ENTER();
  engine_wait_for_submitters();
  CUcontext context;
  TRY(context_current(&context));
  REQUIRE(result && flags < 2 * CU_EVENT_INTERPROCESS, INVALID_VALUE);
  *result = object_new(EVENT, sizeof **result, context);
  (*result)->flags = flags;
  return CUDA_SUCCESS;
}

void event_destroy(CUevent event) {
  node_set_clear(&event->frontier);
  object_free(event);
}

CUresult cuEventDestroy_v2(CUevent event) {
  ENTER();
  REQUIRE(is_a(EVENT, event), INVALID_HANDLE);
  event_destroy(event);
  return CUDA_SUCCESS;
}

WITH_PER_THREAD_TWIN(cuEventRecordWithFlags, _ptsz, (CUevent event, CUstream handle, unsigned flags), event, handle, flags) {
  ENTER_STREAM(handle);
  REQUIRE(is_a(EVENT, event) && event->object.context == stream->object.context, INVALID_HANDLE);
  if (stream->capture && !(flags & CU_EVENT_RECORD_EXTERNAL)) return capture_record(stream, event);
  event->capture_id = 0;
  return stream_submit(stream, &(struct work){.kind = RECORD, .event = event});
}

WITH_PER_THREAD_TWIN(cuEventRecord, _ptsz, (CUevent event, CUstream handle), event, handle) {
  return cuEventRecordWithFlags_body(default_stream, event, handle, 0);
}

WITH_PER_THREAD_TWIN(cuStreamWaitEvent, _ptsz, (CUstream handle, CUevent event, unsigned flags), handle, event, flags) {
  ENTER_STREAM(handle);
  REQUIRE(is_a(EVENT, event), INVALID_HANDLE);
  REQUIRE(!flags, NOT_SUPPORTED);
  if (stream->capture || event->capture_id) return capture_wait(stream, event);
  return stream_submit(stream, &(struct work){.kind = WAIT_FOR_STREAM, .position = event->position});
}

static CUresult prepare_to_wait(CUevent event) {
  REQUIRE(is_a(EVENT, event), INVALID_HANDLE);
  TRY(context_check(event->object.context));
  return event->capture_id ? capture_refuse_event(event) : capture_check_unsafe_call();
}

CUresult cuEventQuery(CUevent event) {
  ENTER();
  TRY(prepare_to_wait(event));
  REQUIRE(engine_has_reached(event->position), NOT_READY);
  return event->object.context->fault;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER();
  TRY(prepare_to_wait(event));
  CUcontext context = event->object.context;
  engine_wait(event->position);
  pools_release_excess();
  return context_check(context);
}

static CUresult check_timed(CUevent event) {
  REQUIRE(is_a(EVENT, event), INVALID_HANDLE);
  if (event->capture_id) return capture_refuse_event(event);
  REQUIRE(event->position.stream && !(event->flags & CU_EVENT_DISABLE_TIMING), INVALID_HANDLE);
  return context_check(event->object.context);
}

CUresult cuEventElapsedTime_v2(float *milliseconds, CUevent start, CUevent end) {
  ENTER();
  REQUIRE(milliseconds, INVALID_VALUE);
  TRY(check_timed(start));
  TRY(check_timed(end));
  REQUIRE(start->object.context == end->object.context, INVALID_HANDLE);
  REQUIRE(engine_has_reached(start->position) && engine_has_reached(end->position), NOT_READY);
  *milliseconds = (float)((double)(int64_t)(end->time - start->time) / MILLISECOND);
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
