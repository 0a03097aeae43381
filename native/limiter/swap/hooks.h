/* The hooks that stand in for the driver where memory can move. For any other memory they do as it always did. */
#pragma once

#include "latch.h"

/* buffers.c. The first and the third are only for a process that swaps. */
CUresult aq_swap_allocate(AQ_REAL(cuMemAlloc_v2) real, CUdeviceptr *out, size_t size);
CUresult aq_swap_allocate_pitched(AQ_REAL(cuMemAllocPitch_v2) real, CUdeviceptr *out, size_t *pitch, size_t width,
                                  size_t height, unsigned element);
CUresult aq_swap_free(AQ_REAL(cuMemFree_v2) real, CUdeviceptr address);
CUresult aq_peer_enabled(CUresult status, CUcontext peer);

/* pools.c */
CUresult aq_swap_allocate_in_order(AQ_REAL(cuMemAllocAsync) real, CUdeviceptr *out, size_t size, CUstream stream);
CUresult aq_swap_allocate_from_pool(AQ_REAL(cuMemAllocFromPoolAsync) real, CUdeviceptr *out, size_t size,
                                    CUmemoryPool pool, CUstream stream);
CUresult aq_swap_free_in_order(AQ_REAL(cuMemFreeAsync) real, CUdeviceptr address, CUstream stream);
CUresult aq_swap_pool_trimmed(CUresult status, CUmemoryPool pool, size_t keep);
CUresult aq_swap_destroy_pool(AQ_REAL(cuMemPoolDestroy) real, CUmemoryPool pool);
CUresult aq_swap_pool_attribute_read(CUresult status, CUmemoryPool pool, CUmemPool_attribute which, void *value);
CUresult aq_swap_pool_attribute_set(CUresult status, CUmemoryPool pool, CUmemPool_attribute which, void *value);
CUresult aq_swap_pool_access_set(CUresult status, CUmemoryPool pool, const CUmemAccessDesc *access, size_t count);

/* physical.c */
CUresult aq_swap_create(AQ_REAL(cuMemCreate) real, CUmemGenericAllocationHandle *out, size_t size,
                        const CUmemAllocationProp *properties, unsigned long long flags);
CUresult aq_swap_release(AQ_REAL(cuMemRelease) real, CUmemGenericAllocationHandle handle);
CUresult aq_swap_retain(AQ_REAL(cuMemRetainAllocationHandle) real, CUmemGenericAllocationHandle *out, void *address);
CUresult aq_swap_map(AQ_REAL(cuMemMap) real, CUdeviceptr address, size_t size, size_t offset,
                     CUmemGenericAllocationHandle handle, unsigned long long flags);
CUresult aq_swap_unmap(AQ_REAL(cuMemUnmap) real, CUdeviceptr address, size_t size);
CUresult aq_swap_set_access(AQ_REAL(cuMemSetAccess) real, CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                            size_t count);
CUresult aq_swap_describe(AQ_REAL(cuMemGetAllocationPropertiesFromHandle) real, CUmemAllocationProp *out,
                          CUmemGenericAllocationHandle handle);
/* Inside the latch, before something outside the process gets to use the memory. The first puts the driver's own
 * handle in place of ours. */
CUresult aq_pin_handle(CUmemGenericAllocationHandle *handle);
CUresult aq_pin_range(CUdeviceptr address, size_t size);

/* pointers.c */
CUresult aq_swap_pointer_attribute(AQ_REAL(cuPointerGetAttribute) real, void *out, CUpointer_attribute which,
                                   CUdeviceptr address);
CUresult aq_swap_pointer_attributes(AQ_REAL(cuPointerGetAttributes) real, unsigned count, CUpointer_attribute *which,
                                    void **out, CUdeviceptr address);
CUresult aq_swap_set_pointer_attribute(AQ_REAL(cuPointerSetAttribute) real, const void *value, CUpointer_attribute which,
                                       CUdeviceptr address);
CUresult aq_swap_address_range(AQ_REAL(cuMemGetAddressRange_v2) real, CUdeviceptr *base, size_t *size, CUdeviceptr address);

/* ipc.c */
CUresult aq_swap_export(AQ_REAL(cuIpcGetMemHandle) real, CUipcMemHandle *out, CUdeviceptr address);
CUresult aq_swap_import(AQ_REAL(cuIpcOpenMemHandle_v2) real, CUdeviceptr *out, CUipcMemHandle handle, unsigned flags);
CUresult aq_swap_close_import(AQ_REAL(cuIpcCloseMemHandle) real, CUdeviceptr address);
