/* Modules, libraries and kernels: what loading code, and launching it for the first time, takes. */
#pragma once

#include "scratch.h"

/* A context has begun, or has ended. The handle is NULL for a primary one. */
void aq_code_enters(struct aq_gpu *gpu, CUcontext handle);
void aq_code_leaves(struct aq_gpu *gpu, CUcontext handle);
/* What a new context takes for the libraries that are loaded into every one. */
int64_t aq_eager_bytes(void);

/* A module or library. A load takes two steps around the driver's call, which is made only if the first
 * succeeds. That is given an image or a path, and may leave `code` NULL. */
struct aq_code;
CUresult aq_begin_module(struct aq_code **code, const void *image, const char *path);
CUresult aq_end_module(struct aq_code *code, CUresult status, const CUmodule *module);
CUresult aq_begin_library(struct aq_code **code, const void *image, const char *path, const CUlibraryOption *options,
                          void *const *values, unsigned count);
CUresult aq_end_library(struct aq_code *code, CUresult status, const CUlibrary *library);
CUresult aq_unload_module(AQ_REAL(cuModuleUnload) real, CUmodule module);
CUresult aq_unload_library(AQ_REAL(cuLibraryUnload) real, CUlibrary library);
CUresult aq_kernels_found(CUresult status, const CUkernel *kernels, unsigned count, CUlibrary library);

/* These go before a call that may load a library into the current context. A CUfunction passes for a kernel. */
CUresult aq_use_library(CUlibrary library);
CUresult aq_use_kernel(const void *kernel);
/* These go before a kernel is launched or put in a graph. A null context is the current one. */
CUresult aq_prepare_kernel(CUfunction kernel, CUcontext handle);
AQ_RARE CUresult aq_prepare_first_launch(CUfunction kernel, CUstream stream);

static inline CUresult aq_prepare_launch(CUfunction kernel, CUstream stream) {
    return aq_kernel_is_ready(kernel) ? CUDA_SUCCESS : aq_prepare_first_launch(kernel, stream);
}

/* For every version of a kernel node's parameters but the first, which has only `func`. */
#define AQ_PREPARE_KERNEL_NODE(node)                                                                         \
    ((node)->func ? aq_prepare_kernel((node)->func, NULL) : aq_prepare_kernel((CUfunction)(node)->kern, (node)->ctx))

static inline CUresult aq_prepare_first_kernel_node(const CUDA_KERNEL_NODE_PARAMS_v1 *node) {
    return node ? aq_prepare_kernel(node->func, NULL) : CUDA_SUCCESS;
}

static inline CUresult aq_prepare_kernel_node(const CUDA_KERNEL_NODE_PARAMS *node) {
    return node ? AQ_PREPARE_KERNEL_NODE(node) : CUDA_SUCCESS;
}

static inline CUresult aq_prepare_node(const CUgraphNodeParams *node) {
    return node && node->type == CU_GRAPH_NODE_TYPE_KERNEL ? AQ_PREPARE_KERNEL_NODE(&node->kernel) : CUDA_SUCCESS;
}
