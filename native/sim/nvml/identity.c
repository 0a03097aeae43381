// What a GPU is, and how it is wired.
#include "library.h"

#define NVIDIA_VENDOR 0x10de

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
  ENTER_DEVICE(name);
  return library_copy_text(name, size, gpu->name);
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *text, unsigned size) {
  ENTER_DEVICE(text);
  char uuid[UUID_TEXT_SIZE];
  gpu_format_uuid(index, uuid);
  return library_copy_text(text, size, uuid);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
  ENTER_DEVICE(minor);
  *minor = gpu->minor;
  return NVML_SUCCESS;
}

void describe_pci(const struct gpu *gpu, nvmlPciInfo_t *pci) {
  *pci = (nvmlPciInfo_t){.bus = gpu->pci_bus, .pciDeviceId = gpu->pci_device_id << 16 | NVIDIA_VENDOR};
  snprintf(pci->busId, sizeof pci->busId, "00000000:%02X:00.0", (uint8_t)gpu->pci_bus);
  snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "0000:%02X:00.0", (uint8_t)gpu->pci_bus);
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
  ENTER_DEVICE(pci);
  describe_pci(gpu, pci);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCudaComputeCapability(nvmlDevice_t device, int *major, int *minor) {
  ENTER_DEVICE(major && minor);
  *major = (int)gpu->compute_major;
  *minor = (int)gpu->compute_minor;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
  ENTER_DEVICE(mode);
  *mode = (nvmlComputeMode_t)gpu->compute_mode;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceSetComputeMode(nvmlDevice_t device, nvmlComputeMode_t mode) {
  ENTER_DEVICE((unsigned)mode < NVML_COMPUTEMODE_COUNT);
  REQUIRE(mode != NVML_COMPUTEMODE_EXCLUSIVE_THREAD, NOT_SUPPORTED);
  gpu->compute_mode = mode;
  return NVML_SUCCESS;
}

// GPUs 0 and 1 share a PCI switch, as do 2 and 3, and so on.
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t device, nvmlDevice_t other, nvmlGpuTopologyLevel_t *level) {
  ENTER_DEVICE(level);
  TRY(library_check_device(other));
  struct gpu *peer = (struct gpu *)other;
  *level = peer->numa_node != gpu->numa_node        ? NVML_TOPOLOGY_SYSTEM
           : (peer - node->gpus) / 2 == index / 2 ? NVML_TOPOLOGY_SINGLE
                                                    : NVML_TOPOLOGY_NODE;
  return NVML_SUCCESS;
}

// Without an NVSwitch, the same pairs are bridged.
static struct gpu *bridged_peer(unsigned index) {
  bool bridged = node->fabric == FABRIC_NONE && (index ^ 1) < node->gpu_count && node->gpus[index ^ 1].nvlinks;
  return bridged ? &node->gpus[index ^ 1] : NULL;
}

#define ENTER_LINK(output) \
  ENTER_DEVICE(output); \
  REQUIRE(gpu->nvlinks, NOT_SUPPORTED); \
  REQUIRE(link < gpu->nvlinks, INVALID_ARGUMENT)

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t *active) {
  ENTER_LINK(active);
  *active = node->fabric == FABRIC_UP || bridged_peer(index) ? NVML_FEATURE_ENABLED : NVML_FEATURE_DISABLED;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, nvmlIntNvLinkDeviceType_t *type) {
  ENTER_LINK(type);
  *type = node->fabric == FABRIC_NONE ? NVML_NVLINK_DEVICE_TYPE_GPU : NVML_NVLINK_DEVICE_TYPE_SWITCH;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link, nvmlPciInfo_t *pci) {
  ENTER_LINK(pci);
  REQUIRE(bridged_peer(index), NOT_SUPPORTED);
  describe_pci(bridged_peer(index), pci);
  return NVML_SUCCESS;
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
// Only Hopper and later report their fabric.
nvmlReturn_t nvmlDeviceGetGpuFabricInfo(nvmlDevice_t device, nvmlGpuFabricInfo_t *info) {
  ENTER_DEVICE(info);
  *info = (nvmlGpuFabricInfo_t){.state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED};
  if (node->fabric != FABRIC_NONE && gpu->compute_major >= 9)
    info->state = node->fabric == FABRIC_UP ? NVML_GPU_FABRIC_STATE_COMPLETED : NVML_GPU_FABRIC_STATE_IN_PROGRESS;
  if (info->state == NVML_GPU_FABRIC_STATE_COMPLETED && (info->cliqueId = node->clique))
    memset(info->clusterUuid, 0xab, sizeof info->clusterUuid);
  return NVML_SUCCESS;
}
