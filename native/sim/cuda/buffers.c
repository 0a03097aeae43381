// The map of addresses. A device address is a host address, so kernels and copies work on it directly.
#include <search.h>
#include <sys/mman.h>

#include "driver.h"

static void *tree;

CUdeviceptr address_space_take(uint64_t size, uint64_t alignment, int protection) {
  char *start = mmap(NULL, size + alignment, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return 0;
  char *base = (char *)round_up((uintptr_t)start, alignment);
  if (base > start) munmap(start, (size_t)(base - start));
  munmap(base + size, (size_t)(start + alignment - base));
  // Or one written byte would take 2 MiB of the host's memory.
  madvise(base, size, MADV_NOHUGEPAGE);
  return (CUdeviceptr)base;
}

// Buffers never overlap, so a range that overlaps one finds it.
static int compare(const void *left, const void *right) {
  const struct buffer *a = left, *b = right;
  return a->base + a->size <= b->base ? -1 : b->base + b->size <= a->base;
}

struct buffer *buffer_add(enum buffer_kind kind, CUdeviceptr base, uint64_t size, CUdevice device,
                          CUcontext context) {
  static uint64_t buffers;
  struct buffer *buffer = object_new(BUFFER, sizeof *buffer, context);
  buffer->kind = kind;
  buffer->base = base;
  buffer->size = size;
  buffer->device = device;
  buffer->id = ++buffers;
  if (!tsearch(buffer, &tree, compare)) abort();
  return buffer;
}

struct buffer *buffer_map(enum buffer_kind kind, uint64_t size, CUdevice device, CUcontext context) {
  if (size > LARGEST_SIZE) return NULL;
  CUdeviceptr base = address_space_take(round_up(size, PAGE), PAGE, PROT_READ | PROT_WRITE);
  return base ? buffer_add(kind, base, size, device, context) : NULL;
}

void buffer_forget(struct buffer *buffer) {
  tdelete(buffer, &tree, compare);
  object_free(buffer);
}

void buffer_unmap(struct buffer *buffer) {
  munmap((void *)buffer->base, round_up(buffer->size, PAGE));
  buffer_forget(buffer);
}

struct buffer *buffer_overlapping(CUdeviceptr base, uint64_t size) {
  struct buffer **found = tfind(&(struct buffer){.base = base, .size = size}, &tree, compare);
  return found ? *found : NULL;
}

bool buffer_is_on_host(const struct buffer *buffer) {
  if (buffer->kind == MAPPING) return physical_is_on_host(buffer->physical);
  return buffer->kind == PINNED || buffer->kind == REGISTERED || buffer->device == CU_DEVICE_CPU;
}

bool range_is_accessible(CUdeviceptr base, uint64_t size) {
  if (size > LARGEST_SIZE) return false;
  for (CUdeviceptr address = base; address < base + size;) {
    struct buffer *buffer = buffer_at(address);
    if (!buffer || buffer->inaccessible) return false;
    address = buffer->base + buffer->size;
    if (buffer->kind != MAPPING) return address >= base + size;
  }
  return true;
}

// With no buffer, gives the zero that cuPointerGetAttributes reports for an unknown address.
static CUresult read_attribute(void *data, CUpointer_attribute attribute, CUdeviceptr address, struct buffer *buffer) {
  static const struct buffer unknown = {.device = CU_DEVICE_INVALID};
  const struct buffer *known = buffer ? buffer : &unknown;
  bool on_host = buffer && buffer_is_on_host(buffer), managed = known->kind == MANAGED;
  REQUIRE(data, INVALID_VALUE);
  switch (attribute) {
  case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)data = known->object.context; break;
  case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    *(unsigned *)data = !buffer ? 0 : on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    break;
  case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)data = buffer ? address : 0; break;
  case CU_POINTER_ATTRIBUTE_HOST_POINTER: *(CUdeviceptr *)data = on_host || managed ? address : 0; break;
  case CU_POINTER_ATTRIBUTE_IS_MANAGED: *(unsigned *)data = managed; break;
  case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)data = known->device; break;
  case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)data = known->id; break;
  case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)data = known->base; break;
  case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)data = known->size; break;
  case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(CUmemoryPool *)data = known->pool; break;
  default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER();
  struct buffer *buffer = buffer_at(address);
  REQUIRE(buffer, INVALID_VALUE);
  return read_attribute(data, attribute, address, buffer);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data, CUdeviceptr address) {
  ENTER();
  REQUIRE(attributes && data, INVALID_VALUE);
  for (unsigned i = 0; i < count; i++) TRY(read_attribute(data[i], attributes[i], address, buffer_at(address)));
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  ENTER_CONTEXT();
  struct buffer *buffer = buffer_at(address);
  REQUIRE(buffer, NOT_FOUND);
  if (base) *base = buffer->base;
  if (size) *size = buffer->size;
  return CUDA_SUCCESS;
}
