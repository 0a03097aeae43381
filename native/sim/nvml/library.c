// Start-up, and finding devices.
#include "library.h"

#include <pthread.h>

static pthread_mutex_t attach_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int sessions;

nvmlReturn_t nvmlInit_v2(void) {
  pthread_mutex_lock(&attach_lock);
  enum attachment attachment = node_attach();
  pthread_mutex_unlock(&attach_lock);
  REQUIRE(attachment != DRIVER_NOT_LOADED, DRIVER_NOT_LOADED);
  REQUIRE(attachment != VERSION_MISMATCH, LIB_RM_VERSION_MISMATCH);
  node_wait_while_hung();
  sessions++;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit(void) { return nvmlInit_v2(); }
nvmlReturn_t nvmlInitWithFlags(UNUSED unsigned flags) { return nvmlInit_v2(); }

nvmlReturn_t nvmlShutdown(void) {
  REQUIRE(sessions > 0, UNINITIALIZED);
  sessions--;
  return NVML_SUCCESS;
}

nvmlReturn_t library_enter(void) {
  REQUIRE(sessions > 0, UNINITIALIZED);
  node_wait_while_hung();
  node_wait_while_checkpointed();
  return NVML_SUCCESS;
}

nvmlReturn_t library_check_device(nvmlDevice_t device) {
  TRY(library_enter());
  uintptr_t offset = (uintptr_t)device - (uintptr_t)node->gpus;
  REQUIRE(offset % sizeof(struct gpu) == 0 && offset / sizeof(struct gpu) < MAX_DEVICES, INVALID_ARGUMENT);
  unsigned gpu = (unsigned)(offset / sizeof(struct gpu));
  REQUIRE(gpu < node->gpu_count || node->gpus[gpu].compute_slices, INVALID_ARGUMENT);
  REQUIRE(!node->gpus[mig_card(gpu)].lost, GPU_IS_LOST);
  return NVML_SUCCESS;
}

nvmlReturn_t library_copy_text(char *buffer, unsigned size, const char *text) {
  REQUIRE(buffer, INVALID_ARGUMENT);
  REQUIRE(strlen(text) < size, INSUFFICIENT_SIZE);
  strcpy(buffer, text);
  return NVML_SUCCESS;
}

const char *nvmlErrorString(nvmlReturn_t code) {
  switch (code) {
  case NVML_SUCCESS: return "Success";
  case NVML_ERROR_UNINITIALIZED: return "Uninitialized";
  case NVML_ERROR_INVALID_ARGUMENT: return "Invalid Argument";
  case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
  case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
  case NVML_ERROR_IN_USE: return "In use by another client";
  case NVML_ERROR_INSUFFICIENT_RESOURCES: return "Insufficient Resources";
  case NVML_ERROR_NOT_FOUND: return "Not Found";
  case NVML_ERROR_INSUFFICIENT_SIZE: return "Insufficient Size";
  case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
  case NVML_ERROR_TIMEOUT: return "Timeout";
  case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
  case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
  default: return "Unknown Error";
  }
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned size) {
  TRY(library_enter());
  return library_copy_text(version, size, node->driver_version);
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) {
  TRY(library_enter());
  REQUIRE(version, INVALID_ARGUMENT);
  *version = (int)node->cuda_version;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion(int *version) { return nvmlSystemGetCudaDriverVersion_v2(version); }

// A container counts only the GPUs whose device files it has.
static unsigned shown_below(unsigned limit) {
  unsigned count = 0;
  for (unsigned gpu = 0; gpu < limit; gpu++) count += node_shows_gpu(gpu);
  return count;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
  TRY(library_enter());
  REQUIRE(count, INVALID_ARGUMENT);
  *count = shown_below(node->gpu_count);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned *result) {
  ENTER_DEVICE(result);
  *result = shown_below(index);
  return NVML_SUCCESS;
}

static nvmlReturn_t hand_out(unsigned gpu, nvmlDevice_t *device) {
  REQUIRE(device, INVALID_ARGUMENT);
  REQUIRE(!node->gpus[mig_card(gpu)].lost, GPU_IS_LOST);
  *device = (nvmlDevice_t)&node->gpus[gpu];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
  TRY(library_enter());
  for (unsigned gpu = 0; gpu < node->gpu_count; gpu++)
    if (node_shows_gpu(gpu) && index-- == 0) return hand_out(gpu, device);
  return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *wanted, nvmlDevice_t *device) {
  TRY(library_enter());
  REQUIRE(wanted, INVALID_ARGUMENT);
  // NVML's manual allows any lost GPU to end the search.
  for (unsigned gpu = 0; gpu < node->gpu_count; gpu++) REQUIRE(!node->gpus[gpu].lost || !node_shows_gpu(gpu), GPU_IS_LOST);
  for (unsigned gpu = 0; gpu < MAX_DEVICES; gpu++) {
    char uuid[UUID_TEXT_SIZE];
    gpu_format_uuid(gpu, uuid);
    if (!strcmp(uuid, wanted) && node_shows_gpu(gpu)) return hand_out(gpu, device);
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId_v2(const char *address, nvmlDevice_t *device) {
  TRY(library_enter());
  unsigned bus;
  REQUIRE(address && sscanf(address, "%*x:%x:", &bus) == 1, INVALID_ARGUMENT);
  for (unsigned gpu = 0; gpu < node->gpu_count; gpu++)
    if (node->gpus[gpu].pci_bus == bus && node_shows_gpu(gpu)) return hand_out(gpu, device);
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) { return nvmlDeviceGetCount_v2(count); }
nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
  return nvmlDeviceGetHandleByIndex_v2(index, device);
}
