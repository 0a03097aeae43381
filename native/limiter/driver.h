/* The real driver, found on first use. */
#pragma once

/* With these, NVIDIA's headers declare every version of a function under its exported name. */
#define __CUDA_API_VERSION_INTERNAL
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <cuda.h>
#include <nvml.h>

#include "os.h"

/* NVIDIA's headers for these need those of OpenGL and VDPAU. */
CUresult cuGLCtxCreate(CUcontext *out, unsigned flags, CUdevice device);
CUresult cuVDPAUCtxCreate(CUcontext *out, unsigned flags, CUdevice device, uint32_t video_device, void *finder);
__typeof__(cuGLCtxCreate) cuGLCtxCreate_v2;
__typeof__(cuVDPAUCtxCreate) cuVDPAUCtxCreate_v2;

#define AQ_REAL(name) __typeof__(&name)

/* What we call without intercepting it. Every driver since CUDA 11.0 has the first group; the
 * second may be NULL. */
#define AQ_CUDA_CALLS(CALL)                                                                                  \
    CALL(cuCtxGetCurrent) CALL(cuCtxGetDevice) CALL(cuCtxGetLimit) CALL(cuCtxPopCurrent_v2)                  \
    CALL(cuCtxPushCurrent_v2) CALL(cuDeviceGetAttribute) CALL(cuDeviceGetCount) CALL(cuDeviceGetUuid)        \
    CALL(cuDevicePrimaryCtxGetState) CALL(cuEventCreate) CALL(cuEventQuery)                                  \
    CALL(cuGraphChildGraphNodeGetGraph) CALL(cuGraphGetNodes) CALL(cuGraphNodeGetType)                       \
    CALL(cuMemHostGetDevicePointer_v2) CALL(cuStreamGetCtx) CALL(cuStreamIsCapturing)                        \
    CALL(cuThreadExchangeStreamCaptureMode)                                                                  \
                                                                                                             \
    CALL(cuCtxFromGreenCtx) CALL(cuDeviceGetDefaultMemPool) CALL(cuDeviceGetGraphMemAttribute)               \
    CALL(cuDeviceGetMemPool) CALL(cuGraphMemAllocNodeGetParams) CALL(cuMemGetDefaultMemPool)                 \
    CALL(cuMemHostRegister_v2) CALL(cuMemHostUnregister) CALL(cuMemAddressReserve) CALL(cuMemAddressFree)    \
    CALL(cuMemImportFromShareableHandle) CALL(cuStreamCreate) CALL(cuCtxGetFlags) CALL(cuCtxSetFlags)        \
    CALL(cuLibraryGetKernelCount) CALL(cuModuleGetLoadingMode)

/* For doors in graphs. A driver that has cuGraphAddBatchMemOpNode has all that are older. */
#define AQ_GRAPH_CALLS(CALL)                                                                                 \
    CALL(cuGraphGetEdges) CALL(cuGraphGetEdges_v2) CALL(cuGraphKernelNodeGetAttribute)                       \
    CALL(cuGraphNodeFindInClone) CALL(cuStreamGetId)

#define AQ_NVML_CALLS(CALL)                                                                                  \
    CALL(nvmlDeviceGetComputeRunningProcesses_v3) CALL(nvmlDeviceGetHandleByUUID) CALL(nvmlDeviceGetUUID)    \
    CALL(nvmlInit_v2)

#define AQ_FIELD(name) AQ_REAL(name) name;
#define STREAM_HOOK(name, suffix, parameters, result) HOOK(name, , ) HOOK(name##suffix, , )

struct aq_cuda {
#define HOOK(name, parameters, result) AQ_FIELD(name)
#define NVML_HOOK(name, parameters, result)
#include "hooks.def"
#undef HOOK
#undef NVML_HOOK
    AQ_CUDA_CALLS(AQ_FIELD)
    AQ_GRAPH_CALLS(AQ_FIELD)
};

struct aq_nvml {
#define HOOK(name, parameters, result)
#define NVML_HOOK(name, parameters, result) AQ_FIELD(name)
#include "hooks.def"
#undef HOOK
#undef NVML_HOOK
    AQ_NVML_CALLS(AQ_FIELD)
};

#undef STREAM_HOOK

enum aq_library { AQ_CUDA, AQ_NVML };

AQ_HOT struct aq_cuda aq_cuda;
extern struct aq_nvml aq_nvml;
AQ_HOT atomic_bool aq_library_bound[2];
extern void *aq_library_handle[2]; /* once it is bound */

/* Fills in the library's table. Without `load`, only a library that the program has loaded is used. */
AQ_RARE bool aq_bind_library(enum aq_library library, bool load);

static inline bool aq_have(enum aq_library library) {
    return atomic_load_explicit(&aq_library_bound[library], memory_order_acquire) || aq_bind_library(library, true);
}

nvmlReturn_t aq_find_nvml_device(const char *uuid, nvmlDevice_t *device);

/* Whether a library's name or path is that of CUDA or NVML. */
bool aq_is_driver(const char *path);

/* While any thread captures a graph, CUDA forbids many harmless calls on all threads, and making one
 * ruins the capture. Our own calls go between these two. */
static inline CUstreamCaptureMode aq_relax_capture(void) {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    aq_cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

static inline void aq_restore_capture(CUstreamCaptureMode mode) { aq_cuda.cuThreadExchangeStreamCaptureMode(&mode); }

/* The `has_ended` for the end of one context. */
static inline bool aq_is_same_context(CUcontext context, CUcontext ended) { return context == ended; }

/* False for a stream that is being captured, and for one that the driver is about to refuse. */
static inline bool aq_stream_executes(CUstream stream) {
    CUstreamCaptureStatus status;
    return aq_cuda.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_NONE;
}
