// Like the real program, this finds NVML with dlopen and dlsym, so a limiter must hook it there.
#include "fields.h"

#include <dlfcn.h>
#include <nvml.h>
#include <stdio.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define NVML(name, ...) ((__typeof__(&name))dlsym(library, #name))(__VA_ARGS__)
#define SET(field, ...) snprintf(row->values[field], TEXT_SIZE, __VA_ARGS__)
#define MIB (1ull << 20)

static void *library;

const char *open_nvml(void) {
  if (!(library = dlopen("libnvidia-ml.so.1", RTLD_NOW))) return "libnvidia-ml.so.1 was not found";
  nvmlReturn_t status = NVML(nvmlInit_v2);
  return status ? NVML(nvmlErrorString, status) : NULL;
}

unsigned count_gpus(void) {
  unsigned count = 0;
  NVML(nvmlDeviceGetCount_v2, &count);
  return count;
}

static void read_identity(nvmlDevice_t device, struct row *row) {
  nvmlPciInfo_t pci;
  int major, minor, cuda;
  unsigned mig, pending_mig;
  NVML(nvmlDeviceGetName, device, row->values[NAME], TEXT_SIZE);
  NVML(nvmlDeviceGetUUID, device, row->values[UUID], TEXT_SIZE);
  NVML(nvmlSystemGetDriverVersion, row->values[DRIVER_VERSION], TEXT_SIZE);
  if (!NVML(nvmlSystemGetCudaDriverVersion_v2, &cuda)) SET(CUDA_LEVEL, "%d.%d", cuda / 1000, cuda % 1000 / 10);
  if (!NVML(nvmlDeviceGetPciInfo_v3, device, &pci)) SET(BUS_ID, "%s", pci.busId);
  if (!NVML(nvmlDeviceGetCudaComputeCapability, device, &major, &minor)) SET(COMPUTE_CAPABILITY, "%d.%d", major, minor);
  if (!NVML(nvmlDeviceGetMigMode, device, &mig, &pending_mig)) SET(MIG_MODE, mig ? "Enabled" : "Disabled");
}

static void read_load(nvmlDevice_t device, struct row *row) {
  nvmlMemory_v2_t memory = {.version = nvmlMemory_v2};
  nvmlUtilization_t rates;
  unsigned value;
  if (!NVML(nvmlDeviceGetMemoryInfo_v2, device, &memory)) {
    SET(MEMORY_TOTAL, "%llu", memory.total / MIB);
    SET(MEMORY_RESERVED, "%llu", memory.reserved / MIB);
    SET(MEMORY_USED, "%llu", memory.used / MIB);
    SET(MEMORY_FREE, "%llu", memory.free / MIB);
  }
  if (!NVML(nvmlDeviceGetUtilizationRates, device, &rates)) {
    SET(GPU_UTILIZATION, "%u", rates.gpu);
    SET(MEMORY_UTILIZATION, "%u", rates.memory);
  }
  if (!NVML(nvmlDeviceGetTemperature, device, NVML_TEMPERATURE_GPU, &value)) SET(TEMPERATURE, "%u", value);
  if (!NVML(nvmlDeviceGetPowerUsage, device, &value)) SET(POWER, "%.2f", value / 1000.0);
  if (!NVML(nvmlDeviceGetEnforcedPowerLimit, device, &value)) SET(POWER_LIMIT, "%.2f", value / 1000.0);
  if (!NVML(nvmlDeviceGetClockInfo, device, NVML_CLOCK_SM, &value)) SET(SM_CLOCK, "%u", value);
  if (!NVML(nvmlDeviceGetClockInfo, device, NVML_CLOCK_MEM, &value)) SET(MEMORY_CLOCK, "%u", value);
}

const char *read_gpu(unsigned index, struct row *row) {
  nvmlDevice_t device;
  nvmlReturn_t status = NVML(nvmlDeviceGetHandleByIndex_v2, index, &device);
  memset(row, 0, sizeof *row);
  SET(INDEX, "%u", index);
  if (status) return NVML(nvmlErrorString, status);
  read_identity(device, row);
  read_load(device, row);
  return NULL;
}

void list_mig_devices(unsigned index) {
  nvmlDevice_t card, device;
  char name[TEXT_SIZE], uuid[TEXT_SIZE];
  if (NVML(nvmlDeviceGetHandleByIndex_v2, index, &card)) return;
  for (unsigned number = 0; !NVML(nvmlDeviceGetMigDeviceHandleByIndex, card, number, &device); number++)
    if (!NVML(nvmlDeviceGetName, device, name, TEXT_SIZE) && !NVML(nvmlDeviceGetUUID, device, uuid, TEXT_SIZE))
      printf("  %-15s Device %2u: (UUID: %s)\n", strstr(name, "MIG "), number, uuid);
}

static void read_process_name(unsigned pid, struct row *row) {
  char path[32];
  snprintf(path, sizeof path, "/proc/%u/cmdline", pid);
  FILE *file = fopen(path, "r");
  if (!file || !fgets(row->values[PROCESS_NAME], TEXT_SIZE, file)) SET(PROCESS_NAME, "[Not Found]");
  if (file) fclose(file);
}

unsigned visit_processes(unsigned index, struct row *row, void (*visit)(const struct row *)) {
  static nvmlProcessInfo_t processes[MOST_PROCESSES];
  unsigned count = MOST_PROCESSES;
  nvmlDevice_t device;
  if (NVML(nvmlDeviceGetHandleByIndex_v2, index, &device)) return 0;
  if (NVML(nvmlDeviceGetComputeRunningProcesses_v3, device, &count, processes)) return 0;
  for (unsigned i = 0; i < count; i++) {
    SET(PID, "%u", processes[i].pid);
    SET(PROCESS_MEMORY, "%llu", processes[i].usedGpuMemory / MIB);
    read_process_name(processes[i].pid, row);
    visit(row);
  }
  return count;
}
