// What nvidia-smi can report, read from NVML as text.
#pragma once

#include <stdbool.h>

enum { TEXT_SIZE = 256, MOST_PROCESSES = 1024 };

enum field {
  INDEX, NAME, UUID, BUS_ID, DRIVER_VERSION, CUDA_LEVEL, COMPUTE_CAPABILITY, MEMORY_TOTAL, MEMORY_RESERVED,
  MEMORY_USED, MEMORY_FREE, GPU_UTILIZATION, MEMORY_UTILIZATION, TEMPERATURE, POWER, POWER_LIMIT, SM_CLOCK,
  MEMORY_CLOCK, MIG_MODE, PID, PROCESS_NAME, PROCESS_MEMORY, FIELDS,
};

// An empty value is one that the card does not have.
struct row {
  char values[FIELDS][TEXT_SIZE];
};

// These return NULL, or NVML's words for what went wrong.
const char *open_nvml(void);
const char *read_gpu(unsigned index, struct row *row);

unsigned count_gpus(void);
// Calls `visit` with the GPU's row, completed for each of its processes. Returns how many.
void list_mig_devices(unsigned index);
unsigned visit_processes(unsigned index, struct row *row, void (*visit)(const struct row *));
