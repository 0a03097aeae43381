// MIG mode, GPU instances and compute instances, under the placement rules of the real cards.
// A GPU instance's handle is its place in its card's state. A compute instance's is its MIG device.
#include "library.h"

#define ENTER_MIG(arguments_are_valid) \
  ENTER_DEVICE(arguments_are_valid); \
  REQUIRE(gpu->features & FEATURE_MIG, NOT_SUPPORTED)
#define ENTER_PRIVILEGED(arguments_are_valid) \
  ENTER_MIG(arguments_are_valid); \
  REQUIRE(node_may_configure_mig(), NO_PERMISSION)
// Declares `card`, `instance`, `start` and `profile` for the parameter `handle`.
#define ENTER_INSTANCE(arguments_are_valid) \
  unsigned card, start; \
  TRY(find_instance(handle, &card, &start)); \
  REQUIRE(arguments_are_valid, INVALID_ARGUMENT); \
  UNUSED struct gpu_instance *instance = &node->gpus[card].instances[start]; \
  UNUSED const struct mig_profile *profile = mig_profile_at(card, start)

// By NVML_COMPUTE_INSTANCE_PROFILE_*, which is also the profile's ID.
static const unsigned compute_slices[] = {1, 2, 3, 4, 7};

static uint32_t run_of(unsigned start, unsigned size) { return ((1u << size) - 1) << start; }

// Of two callers who want the same slices, one gets them.
static bool take(_Atomic uint32_t *taken, uint32_t run) {
  uint32_t before = *taken;
  while (!(before & run))
    if (atomic_compare_exchange_weak(taken, &before, before | run)) return true;
  return false;
}

static bool is_in_use(unsigned device) {
  for (unsigned i = 0; i < node_process_count(); i++) {
    struct usage *usage = &node->processes[i].usage[device];
    if ((usage->contexts || usage->memory) && process_is_alive(&node->processes[i])) return true;
  }
  return false;
}

// The mode

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t device, unsigned *current, unsigned *pending) {
  ENTER_MIG(current && pending);
  *current = gpu->mig_mode;
  *pending = gpu->pending_mig_mode;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceSetMigMode(nvmlDevice_t device, unsigned mode, nvmlReturn_t *activation) {
  ENTER_PRIVILEGED(activation && mode <= NVML_DEVICE_MIG_ENABLE);
  REQUIRE(mode || !gpu->taken_slices, IN_USE);
  gpu->pending_mig_mode = mode;
  *activation = mode == gpu->mig_mode ? NVML_SUCCESS
                : is_in_use(index)    ? NVML_ERROR_IN_USE
                // From Hopper on the change needs no reset.
                : node->no_reset && gpu->compute_major < 9 ? NVML_ERROR_RESET_REQUIRED
                                                           : NVML_SUCCESS;
  if (!*activation) gpu->mig_mode = mode;
  return NVML_SUCCESS;
}

// GPU instances

static const struct mig_profile *profile_by_id(const struct gpu *gpu, unsigned id) {
  for (const struct mig_profile *profile = gpu->profiles; profile->slices; profile++)
    if (profile->id == id) return profile;
  return NULL;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceProfileInfo(nvmlDevice_t device, unsigned kind, nvmlGpuInstanceProfileInfo_t *info) {
  ENTER_MIG(info && kind < NVML_GPU_INSTANCE_PROFILE_COUNT);
  const struct mig_profile *profile = gpu->profiles;
  while (profile->slices && profile->kind != kind) profile++;
  // The stricter of the behaviours that the header describes.
  REQUIRE(profile->slices && gpu->mig_mode, NOT_SUPPORTED);
  *info = (nvmlGpuInstanceProfileInfo_t){
      .id = profile->id, .sliceCount = profile->slices, .instanceCount = profile->most,
      .multiprocessorCount = profile->multiprocessors, .copyEngineCount = profile->copy_engines,
      .decoderCount = profile->decoders, .jpegCount = profile->jpeg_engines, .ofaCount = profile->ofa_engines,
      .memorySizeMB = profile->memory_mib};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstancePossiblePlacements_v2(nvmlDevice_t device, unsigned id,
                                                           nvmlGpuInstancePlacement_t *placements, unsigned *count) {
  ENTER_PRIVILEGED(count);
  const struct mig_profile *profile = profile_by_id(gpu, id);
  REQUIRE(profile, NOT_SUPPORTED);
  *count = 0;
  for (unsigned start = 0; start < MIG_SLICES; start++) {
    if (!(profile->starts & 1u << start)) continue;
    if (placements) placements[*count] = (nvmlGpuInstancePlacement_t){start, profile->size};
    ++*count;
  }
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstances(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *handles, unsigned *count) {
  ENTER_PRIVILEGED(handles && count);
  const struct mig_profile *profile = profile_by_id(gpu, id);
  REQUIRE(profile && gpu->mig_mode, NOT_SUPPORTED);
  *count = 0;
  for (unsigned start = 0; start < MIG_SLICES; start++)
    if (mig_profile_at(index, start) == profile) handles[(*count)++] = (nvmlGpuInstance_t)&gpu->instances[start];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceById(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *handle) {
  ENTER_PRIVILEGED(handle);
  REQUIRE(gpu->mig_mode, NOT_SUPPORTED);
  for (unsigned start = 0; start < MIG_SLICES; start++) {
    if (!mig_profile_at(index, start) || gpu->instances[start].id != id) continue;
    *handle = (nvmlGpuInstance_t)&gpu->instances[start];
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceCreateGpuInstanceWithPlacement(nvmlDevice_t device, unsigned id,
                                                      const nvmlGpuInstancePlacement_t *placement, nvmlGpuInstance_t *handle) {
  ENTER_PRIVILEGED(placement && handle);
  REQUIRE(gpu->mig_mode, NOT_SUPPORTED);
  const struct mig_profile *profile = profile_by_id(gpu, id);
  unsigned start = placement->start, existing = 0;
  REQUIRE(profile && start < MIG_SLICES && profile->starts & 1u << start && placement->size == profile->size, INVALID_ARGUMENT);
  for (unsigned other = 0; other < MIG_SLICES; other++) existing += mig_profile_at(index, other) == profile;
  REQUIRE(existing < profile->most && take(&gpu->taken_slices, run_of(start, profile->size)), INSUFFICIENT_RESOURCES);
  struct gpu_instance *instance = &gpu->instances[start];
  // The real IDs number a tree: 0 for the whole card, 1 and 2 for its halves, and so on.
  instance->id = (MIG_SLICES + start) / profile->size - 1;
  instance->profile = (uint32_t)(profile - gpu->profiles) + 1;
  *handle = (nvmlGpuInstance_t)instance;
  return NVML_SUCCESS;
}

// Takes the last free place, so that callers who rely on the order of creation are found out.
nvmlReturn_t nvmlDeviceCreateGpuInstance(nvmlDevice_t device, unsigned id, nvmlGpuInstance_t *handle) {
  nvmlGpuInstancePlacement_t placements[MIG_SLICES];
  unsigned count;
  TRY(nvmlDeviceGetGpuInstancePossiblePlacements_v2(device, id, placements, &count));
  nvmlReturn_t status = NVML_ERROR_INSUFFICIENT_RESOURCES;
  while (count-- && status == NVML_ERROR_INSUFFICIENT_RESOURCES)
    status = nvmlDeviceCreateGpuInstanceWithPlacement(device, id, &placements[count], handle);
  return status;
}

static nvmlReturn_t find_instance(nvmlGpuInstance_t handle, unsigned *card, unsigned *start) {
  TRY(library_enter());
  REQUIRE(node_may_configure_mig(), NO_PERMISSION);
  for (*card = 0; *card < node->gpu_count; ++*card)
    for (*start = 0; *start < MIG_SLICES; ++*start)
      if (handle == (nvmlGpuInstance_t)&node->gpus[*card].instances[*start] && mig_profile_at(*card, *start))
        return node->gpus[*card].lost ? NVML_ERROR_GPU_IS_LOST : NVML_SUCCESS;
  return NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpuInstanceGetInfo(nvmlGpuInstance_t handle, nvmlGpuInstanceInfo_t *info) {
  ENTER_INSTANCE(info);
  *info = (nvmlGpuInstanceInfo_t){(nvmlDevice_t)&node->gpus[card], instance->id, profile->id, {start, profile->size}};
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpuInstanceDestroy(nvmlGpuInstance_t handle) {
  ENTER_INSTANCE(true);
  REQUIRE(!instance->taken_slices, IN_USE);
  instance->profile = 0;
  node->gpus[card].taken_slices &= ~run_of(start, profile->size);
  return NVML_SUCCESS;
}

// Compute instances

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceProfileInfo(nvmlGpuInstance_t handle, unsigned kind, unsigned engines,
                                                          nvmlComputeInstanceProfileInfo_t *info) {
  ENTER_INSTANCE(info && kind < NVML_COMPUTE_INSTANCE_PROFILE_COUNT && engines < NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_COUNT);
  REQUIRE(kind < COUNT(compute_slices) && compute_slices[kind] <= profile->slices, NOT_SUPPORTED);
  unsigned slices = compute_slices[kind];
  *info = (nvmlComputeInstanceProfileInfo_t){.id = kind, .sliceCount = slices, .instanceCount = profile->slices / slices,
                                             .multiprocessorCount = profile->multiprocessors * slices / profile->slices};
  return NVML_SUCCESS;
}

static void set_up_device(unsigned index, unsigned start, unsigned slices) {
  unsigned card = mig_card(index);
  const struct gpu *parent = &node->gpus[card];
  const struct mig_profile *profile = mig_profile_at(card, start);
  struct gpu *device = &node->gpus[index];
  memcpy(device, parent, offsetof(struct gpu, lost));
  char part[16] = "", name[sizeof device->name];
  if (slices < profile->slices) snprintf(part, sizeof part, "%uc.", slices);
  snprintf(name, sizeof name, "%.32s MIG %.3s%.15s", parent->name, part, profile->name);
  strcpy(device->name, name);
  // As with the real driver, the same instance in the same place gets the same UUID again.
  device->uuid[0] ^= (uint8_t)(index - mig_device(card, 0) + 1);
  device->uuid[1] ^= (uint8_t)(profile->id << 3 | slices);
  device->memory = profile->memory_mib * MIB;
  device->reserved_memory = device->nvlinks = 0;
  device->features &= ~(uint32_t)FEATURE_MIG;
  device->multiprocessors = profile->multiprocessors * slices / profile->slices;
  device->instance_start = start;
  device->compute_slices = slices;
}

nvmlReturn_t nvmlGpuInstanceCreateComputeInstance(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *result) {
  ENTER_INSTANCE(result);
  REQUIRE(id < COUNT(compute_slices) && compute_slices[id] <= profile->slices, NOT_SUPPORTED);
  unsigned slices = compute_slices[id];
  for (unsigned offset = 0; offset + slices <= profile->slices; offset += slices == 3 ? 4 : slices) {
    if (!take(&instance->taken_slices, run_of(offset, slices))) continue;
    set_up_device(mig_device(card, start + offset), start, slices);
    *result = (nvmlComputeInstance_t)&node->gpus[mig_device(card, start + offset)];
    return NVML_SUCCESS;
  }
  return NVML_ERROR_INSUFFICIENT_RESOURCES;
}

nvmlReturn_t nvmlGpuInstanceGetComputeInstanceById(nvmlGpuInstance_t handle, unsigned id, nvmlComputeInstance_t *result) {
  ENTER_INSTANCE(result);
  REQUIRE(id < profile->slices && node->gpus[mig_device(card, start + id)].compute_slices, NOT_FOUND);
  *result = (nvmlComputeInstance_t)&node->gpus[mig_device(card, start + id)];
  return NVML_SUCCESS;
}

#define ENTER_MIG_DEVICE(arguments_are_valid) \
  ENTER_DEVICE(arguments_are_valid); \
  REQUIRE(is_mig_device(index), NOT_SUPPORTED)

nvmlReturn_t nvmlComputeInstanceDestroy(nvmlComputeInstance_t handle) {
  nvmlDevice_t device = (nvmlDevice_t)handle;
  ENTER_MIG_DEVICE(true);
  REQUIRE(node_may_configure_mig(), NO_PERMISSION);
  REQUIRE(!is_in_use(index), IN_USE);
  uint32_t run = run_of(mig_compute_instance_id(index), gpu->compute_slices);
  gpu->compute_slices = 0;
  node->gpus[mig_card(index)].instances[gpu->instance_start].taken_slices &= ~run;
  return NVML_SUCCESS;
}

// MIG devices

nvmlReturn_t nvmlDeviceGetMaxMigDeviceCount(nvmlDevice_t device, unsigned *count) {
  ENTER_DEVICE(count);
  *count = gpu->features & FEATURE_MIG ? MIG_SLICES - 1 : 0;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigDeviceHandleByIndex(nvmlDevice_t device, unsigned wanted, nvmlDevice_t *result) {
  ENTER_MIG(result && wanted < MIG_SLICES - 1);
  for (unsigned slice = 0; slice < MIG_SLICES; slice++) {
    if (!node_shows_gpu(mig_device(index, slice)) || wanted--) continue;
    *result = (nvmlDevice_t)&node->gpus[mig_device(index, slice)];
    return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceIsMigDeviceHandle(nvmlDevice_t device, unsigned *result) {
  ENTER_DEVICE(result);
  *result = is_mig_device(index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t device, nvmlDevice_t *parent) {
  ENTER_MIG_DEVICE(parent);
  *parent = (nvmlDevice_t)&node->gpus[mig_card(index)];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
  ENTER_MIG_DEVICE(id);
  *id = mig_gpu_instance_id(index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeInstanceId(nvmlDevice_t device, unsigned *id) {
  ENTER_MIG_DEVICE(id);
  *id = mig_compute_instance_id(index);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetAttributes_v2(nvmlDevice_t device, nvmlDeviceAttributes_t *attributes) {
  ENTER_MIG_DEVICE(attributes);
  const struct mig_profile *profile = mig_profile_at(mig_card(index), gpu->instance_start);
  REQUIRE(profile, INVALID_ARGUMENT);
  *attributes = (nvmlDeviceAttributes_t){
      .multiprocessorCount = gpu->multiprocessors, .sharedCopyEngineCount = profile->copy_engines,
      .sharedDecoderCount = profile->decoders, .sharedJpegCount = profile->jpeg_engines,
      .sharedOfaCount = profile->ofa_engines, .gpuInstanceSliceCount = profile->slices,
      .computeInstanceSliceCount = gpu->compute_slices, .memorySizeMB = profile->memory_mib};
  return NVML_SUCCESS;
}
