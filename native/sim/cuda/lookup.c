// cuGetProcAddress: the newest variant of a function that the caller's CUDA version knows.
#include "driver.h"

#include <cudaTypedefs.h>

// This compiles only if NVIDIA's typedef for that version has the function's signature.
#define CHECKED(name, suffix, since) _Generic(&name##suffix, PFN_##name##_v##since: name##suffix)
#define ONE(name, suffix, since) {#name, since, CHECKED(name, suffix, since), NULL},
#define TWINS(name, suffix, since, twin) {#name, since, CHECKED(name, suffix, since), name##suffix##twin},

static const struct variant {
  const char *name;
  int since;
  void *function, *per_thread;
} variants[] = {
#include "variants.inc"
};

CUresult cuGetProcAddress_v2(const char *name, void **result, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
  int newest;
  cuDriverGetVersion(&newest);
  REQUIRE(name && result && version <= newest && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, INVALID_VALUE);
  CUdriverProcAddressQueryResult outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  const struct variant *best = NULL;
  for (const struct variant *variant = variants; variant < variants + COUNT(variants); variant++) {
    if (strcmp(variant->name, name)) continue;
    outcome = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (variant->since <= version && (!best || variant->since > best->since)) best = variant;
  }
  bool per_thread = best && best->per_thread && flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  *result = per_thread ? best->per_thread : best ? best->function : NULL;
  if (status) *status = best ? CU_GET_PROC_ADDRESS_SUCCESS : outcome;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **result, int version, cuuint64_t flags) {
  TRY(cuGetProcAddress_v2(name, result, version, flags, NULL));
  return *result ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
