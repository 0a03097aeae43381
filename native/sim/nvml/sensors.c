// Clocks, heat, power and counters: plausible figures that follow the load, and no more than that.
#include "library.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static unsigned by_load(struct gpu *gpu, unsigned idle, unsigned busy) {
  return idle + (unsigned)((busy - idle) * recent_load(&gpu->recent));
}

static uint64_t millijoules(struct gpu *gpu) {
  uint64_t powered = (clock_now() - node->loaded_at) / MILLISECOND, busy = gpu->gpu_time / MILLISECOND;
  return powered * gpu->idle_watts + busy * (gpu->max_watts - gpu->idle_watts);
}

#define READING(name, type, value) \
  nvmlReturn_t name(nvmlDevice_t device, type *result) { \
    ENTER_DEVICE(result); \
    *result = value; \
    return NVML_SUCCESS; \
  }

READING(nvmlDeviceGetPowerUsage, unsigned, by_load(gpu, gpu->idle_watts * 1000, gpu->max_watts * 1000))
READING(nvmlDeviceGetEnforcedPowerLimit, unsigned, gpu->max_watts * 1000)
READING(nvmlDeviceGetTotalEnergyConsumption, unsigned long long, millijoules(gpu))
READING(nvmlDeviceGetPcieReplayCounter, unsigned, 0)

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t clock, unsigned *mhz) {
  ENTER_DEVICE(mhz && clock < NVML_CLOCK_COUNT);
  *mhz = clock == NVML_CLOCK_MEM ? gpu->memory_mhz : gpu->sm_mhz;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t sensor, unsigned *celsius) {
  ENTER_DEVICE(celsius && sensor == NVML_TEMPERATURE_GPU);
  *celsius = by_load(gpu, 32, 68);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetEncoderUtilization(nvmlDevice_t device, unsigned *percent, unsigned *microseconds) {
  ENTER_DEVICE(percent && microseconds);
  *percent = 0;
  *microseconds = SECOND / MICROSECOND;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDecoderUtilization(nvmlDevice_t device, unsigned *percent, unsigned *microseconds) {
  return nvmlDeviceGetEncoderUtilization(device, percent, microseconds);
}

static nvmlReturn_t read_field(struct gpu *gpu, unsigned field, unsigned long long *value) {
  *value = 0;
  switch (field) {
  case NVML_FI_DEV_MEMORY_TEMP:
    REQUIRE(gpu->features & FEATURE_HBM, NOT_SUPPORTED);
    *value = by_load(gpu, 36, 74);
    return NVML_SUCCESS;
  case NVML_FI_DEV_TOTAL_ENERGY_CONSUMPTION: *value = millijoules(gpu); return NVML_SUCCESS;
  case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX:
  case NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX: return gpu->nvlinks ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
  case NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: *value = gpu->recovery_action; return NVML_SUCCESS;
  case NVML_FI_DEV_ECC_SBE_VOL_TOTAL:
  case NVML_FI_DEV_ECC_DBE_VOL_TOTAL:
    *value = field == NVML_FI_DEV_ECC_DBE_VOL_TOTAL && gpu->bad_memory;
    return gpu->features & FEATURE_DATA_CENTRE ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
  // Cards retired pages until Ampere, and have remapped rows since.
  case NVML_FI_DEV_RETIRED_PENDING_DBE:
    *value = gpu->bad_memory;
    return gpu->features & FEATURE_DATA_CENTRE && gpu->compute_major < 8 ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
  case NVML_FI_DEV_REMAPPED_COR:
  case NVML_FI_DEV_REMAPPED_UNC:
  case NVML_FI_DEV_REMAPPED_FAILURE:
    *value = field == NVML_FI_DEV_REMAPPED_FAILURE && gpu->bad_memory;
    return gpu->features & FEATURE_DATA_CENTRE && gpu->compute_major >= 8 ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
  default: return NVML_ERROR_NOT_SUPPORTED;
  }
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *fields) {
  ENTER_DEVICE(fields && count > 0);
  for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    field->nvmlReturn = read_field(gpu, field->fieldId, &field->value.ullVal);
  }
  return NVML_SUCCESS;
}

struct nvmlGpmSample_st {
  uint64_t taken_at, gpu_time, bytes_moved, bytes_to_host, bytes_from_host, bytes_per_nanosecond;
};

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
  ENTER_DEVICE(support);
  support->isSupportedDevice = !!(gpu->features & FEATURE_GPM);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
  REQUIRE(sample, INVALID_ARGUMENT);
  REQUIRE(*sample = calloc(1, sizeof **sample), MEMORY);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
  REQUIRE(sample, INVALID_ARGUMENT);
  free(sample);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
  ENTER_DEVICE(sample);
  REQUIRE(gpu->features & FEATURE_GPM, NOT_SUPPORTED);
  *sample = (struct nvmlGpmSample_st){clock_now(),        gpu->gpu_time,        gpu->bytes_moved,
                                      gpu->bytes_to_host, gpu->bytes_from_host, gpu->bytes_per_nanosecond};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned id, nvmlGpmSample_t sample) {
  ENTER_DEVICE(sample);
  for (unsigned part = MAX_GPUS; part < MAX_DEVICES; part++)
    if (is_part_of(part, index) && node_shows_gpu(part) && mig_gpu_instance_id(part) == id)
      return nvmlGpmSampleGet((nvmlDevice_t)&node->gpus[part], sample);
  return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
  TRY(library_enter());
  REQUIRE(request && request->sample1 && request->sample2 && request->numMetrics <= COUNT(request->metrics), INVALID_ARGUMENT);
  nvmlGpmSample_t before = request->sample1, after = request->sample2;
  REQUIRE(before->taken_at && after->taken_at > before->taken_at, INVALID_ARGUMENT);
#define RATE(counter) ((double)(after->counter - before->counter) / (double)(after->taken_at - before->taken_at))
  for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
    metric->nvmlReturn = NVML_SUCCESS;
    switch (metric->metricId) {
    case NVML_GPM_METRIC_GRAPHICS_UTIL:
    case NVML_GPM_METRIC_SM_UTIL: metric->value = 100 * MIN(RATE(gpu_time), 1); break;
    case NVML_GPM_METRIC_ANY_TENSOR_UTIL: metric->value = 0; break;
    case NVML_GPM_METRIC_DRAM_BW_UTIL: metric->value = 100 * MIN(RATE(bytes_moved) / (double)after->bytes_per_nanosecond, 1); break;
    case NVML_GPM_METRIC_PCIE_TX_PER_SEC: metric->value = RATE(bytes_to_host) * SECOND / MIB; break;
    case NVML_GPM_METRIC_PCIE_RX_PER_SEC: metric->value = RATE(bytes_from_host) * SECOND / MIB; break;
    default: metric->nvmlReturn = NVML_ERROR_NOT_SUPPORTED;
    }
  }
  return NVML_SUCCESS;
}
