/* NVML's figure for this process. */
#pragma once

#include "tenant.h"

void aq_start_measuring(void);
/* Bytes, or -1 where NVML is missing or does not list us, as when it shows host PIDs only. */
int64_t aq_measure_process(struct aq_gpu *gpu);
