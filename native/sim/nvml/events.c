// XID events, from the fault switch.
#include "library.h"

#define EVENT_TYPES (nvmlEventTypeXidCriticalError | nvmlEventTypeSingleBitEccError | nvmlEventTypeDoubleBitEccError)
#define POLL (50 * MILLISECOND)

struct nvmlEventSet_st {
  uint64_t next;
  // For each GPU, the first XID that is reported.
  uint64_t since[MAX_GPUS];
};

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *set) {
  TRY(library_enter());
  REQUIRE(set, INVALID_ARGUMENT);
  REQUIRE(*set = malloc(sizeof **set), MEMORY);
  (*set)->next = node->xid_count;
  memset((*set)->since, 0xff, sizeof (*set)->since);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t set) {
  free(set);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetSupportedEventTypes(nvmlDevice_t device, unsigned long long *types) {
  ENTER_DEVICE(types);
  *types = EVENT_TYPES;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
  ENTER_DEVICE(set);
  REQUIRE(!is_mig_device(index), INVALID_ARGUMENT);
  REQUIRE(!(types & ~(unsigned long long)EVENT_TYPES), NOT_SUPPORTED);
  if (types & nvmlEventTypeXidCriticalError && set->since[index] == UINT64_MAX) set->since[index] = node->xid_count;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *event, unsigned milliseconds) {
  REQUIRE(set && event, INVALID_ARGUMENT);
  for (uint64_t deadline = clock_now() + milliseconds * MILLISECOND;;) {
    TRY(library_enter());
    uint64_t count = node->xid_count;
    if (count - set->next > MAX_XIDS) set->next = count - MAX_XIDS;
    while (set->next < count) {
      struct xid *xid = &node->xids[set->next % MAX_XIDS];
      unsigned source = xid->gpu % MAX_DEVICES, gpu = mig_card(source);
      if (set->next++ < set->since[gpu]) continue;
      *event = (nvmlEventData_t){(nvmlDevice_t)&node->gpus[gpu], nvmlEventTypeXidCriticalError, xid->number, UINT32_MAX, UINT32_MAX};
      if (is_mig_device(source)) {
        event->gpuInstanceId = mig_gpu_instance_id(source);
        event->computeInstanceId = mig_compute_instance_id(source);
      }
      return NVML_SUCCESS;
    }
    uint64_t now = clock_now();
    REQUIRE(now < deadline, TIMEOUT);
    clock_sleep(MIN(deadline - now, POLL));
  }
}
