#include "modules.h"
#include "mps/protocol.h"

#define DEFAULT_STACK 1024
#define DEFAULT_HEAP (8 * MIB)
#define SMALLEST_FOOTPRINT (100 * MIB)
#define LARGEST_STACK (512 << 10)

static CUcontext primaries[MAX_GPUS];
static __thread CUcontext stack[64];
static __thread unsigned depth;

static CUcontext top(void) { return depth ? stack[depth - 1] : NULL; }

CUresult context_check(CUcontext context) {
  REQUIRE(context, INVALID_CONTEXT);
  REQUIRE(is_a(CONTEXT, context) && context->active, CONTEXT_IS_DESTROYED);
  REQUIRE(!device_gpu(context->device)->lost, UNKNOWN);
  return context->fault ?: mps_fault();
}

CUresult context_current(CUcontext *context) { return context_check(*context = top()); }

// Every thread that the card can hold at once has a stack set aside, and as much again besides.
static uint64_t footprint_of(CUcontext context) {
  if (mps_is_server()) return MPS_SERVER_MEMORY;
  const struct gpu *gpu = device_gpu(context->device);
  uint64_t threads = (uint64_t)mps_multiprocessors(gpu) * gpu->threads_per_multiprocessor;
  uint64_t stacks = threads * (MAX(context->limits[CU_LIMIT_STACK_SIZE], DEFAULT_STACK) - DEFAULT_STACK);
  return round_up(MAX(threads * 2 * DEFAULT_STACK, SMALLEST_FOOTPRINT) + stacks, PAGE);
}

static void deactivate(CUcontext context);

static CUresult activate(CUcontext context) {
  static uint64_t contexts;
  REQUIRE(!device_gpu(context->device)->lost, UNKNOWN);
  REQUIRE(device_admits(context->device), DEVICE_UNAVAILABLE);
  context->limits[CU_LIMIT_STACK_SIZE] = DEFAULT_STACK;
  context->limits[CU_LIMIT_MALLOC_HEAP_SIZE] = DEFAULT_HEAP;
  context->limits[CU_LIMIT_PRINTF_FIFO_SIZE] = MIB;
  context->footprint = footprint_of(context);
  TRY(device_charge(context->device, context->footprint));
  device_usage(context->device)->contexts++;
  context->active = true;
  context->fault = CUDA_SUCCESS;
  context->id = ++contexts;
  context->legacy_stream = stream_new(context, CU_STREAM_DEFAULT);
  CUresult status = libraries_load_eagerly(context);
  if (status) deactivate(context);
  return status;
}

// Pools, graph memory and VMM belong to the device, and stay.
static void deactivate(CUcontext context) {
  if (!context->active) return;
  context->active = false;
  engine_drain(context);
  EACH(CUstream, stream, STREAM) if (stream->object.context == context) stream_destroy(stream);
  EACH(CUevent, event, EVENT) if (event->object.context == context) event_destroy(event);
  modules_unload_all(context);
  arrays_destroy_all(context);
  EACH(struct buffer *, buffer, BUFFER) if (buffer->object.context == context) memory_free(buffer);
  device_credit(context->device, context->footprint);
  device_usage(context->device)->contexts--;
}

static CUcontext context_new(CUdevice device) {
  CUcontext context = object_new(CONTEXT, sizeof *context, NULL);
  context->device = device;
  return context;
}

#define ENTER_PRIMARY() \
  ENTER(); \
  REQUIRE(device_exists(device), INVALID_DEVICE); \
  if (!primaries[device]) (primaries[device] = context_new(device))->primary = true; \
  CUcontext primary = primaries[device]

CUresult cuDevicePrimaryCtxRetain(CUcontext *result, CUdevice device) {
  ENTER_PRIMARY();
  REQUIRE(result, INVALID_VALUE);
  if (!primary->active) TRY(activate(primary));
  primary->retained++;
  *result = primary;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  ENTER_PRIMARY();
  REQUIRE(primary->retained, INVALID_CONTEXT);
  if (--primary->retained == 0) deactivate(primary);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  ENTER_PRIMARY();
  deactivate(primary);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
  ENTER_PRIMARY();
  primary->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return cuDevicePrimaryCtxRelease_v2(device); }
CUresult cuDevicePrimaryCtxReset(CUdevice device) { return cuDevicePrimaryCtxReset_v2(device); }
CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
  return cuDevicePrimaryCtxSetFlags_v2(device, flags);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  ENTER_PRIMARY();
  REQUIRE(flags && active, INVALID_VALUE);
  *flags = primary->flags;
  *active = primary->active;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext *result, unsigned flags, CUdevice device) {
  ENTER();
  REQUIRE(result && depth < COUNT(stack), INVALID_VALUE);
  REQUIRE(device_exists(device), INVALID_DEVICE);
  CUcontext context = context_new(device);
  context->flags = flags;
  CUresult status = activate(context);
  if (status) object_free(context);
  else *result = stack[depth++] = context;
  return status;
}

CUresult cuCtxCreate_v3(CUcontext *result, UNUSED CUexecAffinityParam *affinities, int count, unsigned flags,
                        CUdevice device) {
  REQUIRE(count == 0, UNSUPPORTED_EXEC_AFFINITY);
  return cuCtxCreate_v2(result, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext *result, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
  return cuCtxCreate_v3(result, NULL, parameters ? parameters->numExecAffinityParams : 0, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  ENTER();
  REQUIRE(context, INVALID_VALUE);
  REQUIRE(is_a(CONTEXT, context) && context->active && !context->primary, INVALID_CONTEXT);
  deactivate(context);
  if (top() == context) depth--;
  object_free(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context) { return cuCtxDestroy_v2(context); }

// Here a green context is one more context with all the card's cores, whatever its resources say.
CUresult cuGreenCtxCreate(CUgreenCtx *result, UNUSED CUdevResourceDesc resources, CUdevice device, unsigned flags) {
  REQUIRE(flags == CU_GREEN_CTX_DEFAULT_STREAM, INVALID_VALUE);
  TRY(cuCtxCreate_v2((CUcontext *)result, 0, device));
  return cuCtxPopCurrent_v2(NULL);
}

CUresult cuCtxFromGreenCtx(CUcontext *result, CUgreenCtx green) {
  REQUIRE(result && green, INVALID_VALUE);
  *result = (CUcontext)green;
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUgreenCtx green) { return cuCtxDestroy_v2((CUcontext)green); }

CUresult cuCtxAttach(CUcontext *result, unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(result && !flags, INVALID_VALUE);
  (*result = context)->retained++;
  return CUDA_SUCCESS;
}

static CUresult drop_attachment(CUcontext attached, bool *last) {
  ENTER_CONTEXT();
  REQUIRE(attached == context, INVALID_CONTEXT);
  if (!(*last = !context->retained)) context->retained--;
  return CUDA_SUCCESS;
}

CUresult cuCtxDetach(CUcontext context) {
  bool last;
  TRY(drop_attachment(context, &last));
  return last ? cuCtxDestroy_v2(context) : CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  ENTER();
  REQUIRE(context && depth < COUNT(stack), INVALID_VALUE);
  REQUIRE(is_a(CONTEXT, context), INVALID_CONTEXT);
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *result) {
  ENTER();
  REQUIRE(depth, INVALID_CONTEXT);
  if (result) *result = top();
  depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER();
  REQUIRE(!context || is_a(CONTEXT, context), INVALID_CONTEXT);
  if (depth) depth--;
  if (context) stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *result) {
  ENTER();
  REQUIRE(result, INVALID_VALUE);
  *result = top();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
  ENTER();
  if (!context) context = top();
  REQUIRE(context, INVALID_CONTEXT);
  REQUIRE(is_a(CONTEXT, context), CONTEXT_IS_DESTROYED);
  REQUIRE(device, INVALID_VALUE);
  *device = context->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  ENTER();
  if (!context) context = top();
  TRY(context_check(context));
  REQUIRE(id, INVALID_VALUE);
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags) {
  ENTER_CONTEXT();
  REQUIRE(flags, INVALID_VALUE);
  *flags = context->flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
  ENTER_CONTEXT();
  context->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  ENTER();
  if (!context) context = top();
  TRY(context_check(context));
  TRY(capture_check_context_wait(context));
  engine_drain(context);
  pools_release_excess();
  TRY(mps_check_server());
  return context_check(context);
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

CUresult context_set_limit(CUcontext context, CUlimit limit, size_t value) {
  size_t previous = context->limits[limit];
  context->limits[limit] = value;
  uint64_t footprint = footprint_of(context);
  if (footprint <= context->footprint) {
    device_credit(context->device, context->footprint - footprint);
  } else if (device_charge(context->device, footprint - context->footprint)) {
    context->limits[limit] = previous;
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  context->footprint = footprint;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  ENTER_CONTEXT();
  REQUIRE((unsigned)limit < CU_LIMIT_MAX, INVALID_VALUE);
  REQUIRE(value <= (limit == CU_LIMIT_STACK_SIZE ? LARGEST_STACK : LARGEST_SIZE), INVALID_VALUE);
  return context_set_limit(context, limit, value);
}

CUresult cuCtxGetLimit(size_t *value, CUlimit limit) {
  ENTER_CONTEXT();
  REQUIRE(value && (unsigned)limit < CU_LIMIT_MAX, INVALID_VALUE);
  *value = context->limits[limit];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  ENTER_CONTEXT();
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return CUDA_SUCCESS;
}
