// What kind of card a GPU is.
#include "library.h"

nvmlReturn_t nvmlDeviceGetBrand(nvmlDevice_t device, nvmlBrandType_t *brand) {
  ENTER_DEVICE(brand);
  *brand = strstr(gpu->name, "GeForce") ? NVML_BRAND_GEFORCE
           : strstr(gpu->name, "V100")  ? NVML_BRAND_TESLA
                                        : NVML_BRAND_NVIDIA;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetArchitecture(nvmlDevice_t device, nvmlDeviceArchitecture_t *architecture) {
  ENTER_DEVICE(architecture);
  unsigned capability = 10 * gpu->compute_major + gpu->compute_minor;
  *architecture = capability >= 100  ? NVML_DEVICE_ARCH_BLACKWELL
                  : capability >= 90 ? NVML_DEVICE_ARCH_HOPPER
                  : capability >= 89 ? NVML_DEVICE_ARCH_ADA
                  : capability >= 80 ? NVML_DEVICE_ARCH_AMPERE
                  : capability >= 75 ? NVML_DEVICE_ARCH_TURING
                                     : NVML_DEVICE_ARCH_VOLTA;
  return NVML_SUCCESS;
}
