// The inside of the simulated libnvidia-ml. A device handle is the GPU's place in the shared state.
#pragma once

// This declares every version under its own name. What it declares is exported.
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#pragma GCC visibility push(default)
#include <nvml.h>
#pragma GCC visibility pop

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "node.h"

#define REQUIRE(condition, error) \
  do { \
    if (!(condition)) return NVML_ERROR_##error; \
  } while (0)
#define TRY(call) \
  do { \
    nvmlReturn_t failure_ = (call); \
    if (failure_) return failure_; \
  } while (0)
// Declares `gpu` and `index` for the parameter `device`.
#define ENTER_DEVICE(arguments_are_valid) \
  TRY(library_check_device(device)); \
  REQUIRE(arguments_are_valid, INVALID_ARGUMENT); \
  UNUSED struct gpu *gpu = (struct gpu *)device; \
  UNUSED unsigned index = (unsigned)(gpu - node->gpus)

nvmlReturn_t library_enter(void);
nvmlReturn_t library_check_device(nvmlDevice_t device);
nvmlReturn_t library_copy_text(char *buffer, unsigned size, const char *text);
void describe_pci(const struct gpu *gpu, nvmlPciInfo_t *pci);
