/* What the tenant is shown: only its own GPUs, each as large as its share. Functions that take a
 * status edit the answer that the driver has just given. */
#pragma once

#include "driver.h"

CUresult aq_init_with_granted_gpus(AQ_REAL(cuInit) real, unsigned flags);
CUresult aq_show_free(AQ_REAL(cuMemGetInfo_v2) real, size_t *available, size_t *total);
CUresult aq_show_total(CUresult status, size_t *total, CUdevice device);

nvmlReturn_t aq_show_memory(nvmlReturn_t status, nvmlDevice_t device, nvmlMemory_t *memory);
nvmlReturn_t aq_show_memory_v2(nvmlReturn_t status, nvmlDevice_t device, nvmlMemory_v2_t *memory);
nvmlReturn_t aq_show_count(nvmlReturn_t status, unsigned *count);
nvmlReturn_t aq_show_device(AQ_REAL(nvmlDeviceGetHandleByIndex_v2) real, unsigned index, nvmlDevice_t *out);
nvmlReturn_t aq_show_index(nvmlReturn_t status, nvmlDevice_t device, unsigned *index);
