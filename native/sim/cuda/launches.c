#include "driver.h"

#define MOST_THREADS_IN_BLOCK 1024

CUresult launch_describe(CUcontext context, const CUlaunchConfig *config, CUfunction function, void **parameters,
                         void **extra, struct work *work) {
  uint64_t block = (uint64_t)config->blockDimX * config->blockDimY * config->blockDimZ;
  REQUIRE(block && block <= MOST_THREADS_IN_BLOCK, INVALID_VALUE);
  REQUIRE(config->gridDimX && config->gridDimY && config->gridDimZ, INVALID_VALUE);
  TRY(function_prepare(context, function, parameters, extra, work));
  work->kernel.threads = (uint64_t)config->gridDimX * config->blockDimX;
  if (work->kernel.behaviour == ADD) {
    uint64_t bytes = 3 * sizeof(float) * MIN(work->kernel.threads, work->kernel.arguments[3]);
    work->gpu_time += bytes / device_gpu(context->device)->bytes_per_nanosecond;
  }
  return CUDA_SUCCESS;
}

WITH_PER_THREAD_TWIN(cuLaunchKernelEx, _ptsz,
                     (const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra),
                     config, function, parameters, extra) {
  REQUIRE(config, INVALID_VALUE);
  ENTER_STREAM(config->hStream);
  struct work work;
  TRY(launch_describe(stream->object.context, config, function, parameters, extra, &work));
  return stream_submit(stream, &work);
}

WITH_PER_THREAD_TWIN(cuLaunchKernel, _ptsz,
                     (CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared, CUstream handle, void **parameters, void **extra),
                     function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, handle, parameters, extra) {
  CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, handle, NULL, 0};
  return cuLaunchKernelEx_body(default_stream, &config, function, parameters, extra);
}

WITH_PER_THREAD_TWIN(cuLaunchCooperativeKernel, _ptsz,
                     (CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                      unsigned block_y, unsigned block_z, unsigned shared, CUstream handle, void **parameters),
                     function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, handle, parameters) {
  CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, handle, NULL, 0};
  return cuLaunchKernelEx_body(default_stream, &config, function, parameters, NULL);
}

WITH_PER_THREAD_TWIN(cuLaunchHostFunc, _ptsz, (CUstream handle, CUhostFn function, void *data), handle, function, data) {
  ENTER_STREAM(handle);
  REQUIRE(function, INVALID_VALUE);
  return stream_submit(stream, &(struct work){.kind = CALL_HOST, .host = {.function = function, .data = data}});
}

WITH_PER_THREAD_TWIN(cuStreamAddCallback, _ptsz, (CUstream handle, CUstreamCallback callback, void *data, unsigned flags),
                     handle, callback, data, flags) {
  ENTER_STREAM(handle);
  REQUIRE(callback && !flags, INVALID_VALUE);
  if (stream->capture) return capture_refuse(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return stream_submit(stream, &(struct work){.kind = CALL_HOST, .host = {NULL, callback, handle, data}});
}
