// Memory that belongs to a context: plain, pitched, managed and pinned.
#include <sys/mman.h>

#include "driver.h"

#define UNIT 512
#define UNITS (PAGE / UNIT)
#define LARGEST_SMALL_BUFFER MIB

// A page that small buffers share. The card holds all of it for as long as one of them lives.
struct block {
  struct object object;
  CUdeviceptr base;
  unsigned free_units;
  bool taken[UNITS];
};

static bool *find_room(struct block *block, unsigned units) {
  if (block->free_units < units) return NULL;
  bool *start = block->taken, *end = start + UNITS;
  while ((start = memchr(start, false, (size_t)(end - start))) && units <= end - start) {
    bool *obstacle = memchr(start, true, units);
    if (!obstacle) return start;
    start = obstacle;
  }
  return NULL;
}

static struct buffer *carve(struct block *block, bool *room, uint64_t size) {
  unsigned units = (unsigned)(round_up(size, UNIT) / UNIT);
  memset(room, true, units);
  block->free_units -= units;
  CUcontext context = block->object.context;
  CUdeviceptr base = block->base + (uint64_t)(room - block->taken) * UNIT;
  struct buffer *buffer = buffer_add(PLAIN, base, size, context->device, context);
  buffer->block = block;
  return buffer;
}

static CUresult take_pages(CUdevice device, uint64_t size, CUdeviceptr *base) {
  TRY(device_charge(device, size));
  if ((*base = address_space_take(size, PAGE, PROT_READ | PROT_WRITE))) return CUDA_SUCCESS;
  device_credit(device, size);
  return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult memory_allocate(CUcontext context, uint64_t size, struct buffer **buffer) {
  CUdeviceptr base;
  REQUIRE(size <= LARGEST_SIZE, OUT_OF_MEMORY);
  if (size > LARGEST_SMALL_BUFFER) {
    TRY(take_pages(context->device, round_up(size, PAGE), &base));
    *buffer = buffer_add(PLAIN, base, size, context->device, context);
    return CUDA_SUCCESS;
  }
  EACH(struct block *, block, BLOCK) {
    bool *room = block->object.context == context ? find_room(block, (unsigned)(round_up(size, UNIT) / UNIT)) : NULL;
    if (!room) continue;
    *buffer = carve(block, room, size);
    return CUDA_SUCCESS;
  }
  TRY(take_pages(context->device, PAGE, &base));
  struct block *block = object_new(BLOCK, sizeof *block, context);
  block->base = base;
  block->free_units = UNITS;
  *buffer = carve(block, block->taken, size);
  return CUDA_SUCCESS;
}

static void free_small(struct buffer *buffer) {
  struct block *block = buffer->block;
  unsigned units = (unsigned)(round_up(buffer->size, UNIT) / UNIT);
  memset(block->taken + (buffer->base - block->base) / UNIT, false, units);
  if ((block->free_units += units) == UNITS) {
    munmap((void *)block->base, PAGE);
    device_credit(buffer->device, PAGE);
    object_free(block);
  }
  buffer_forget(buffer);
}

void memory_free(struct buffer *buffer) {
  if (buffer->block) return free_small(buffer);
  if (buffer->kind == REGISTERED) return buffer_forget(buffer);
  if (buffer->kind == MANAGED) device_usage(buffer->device)->managed_memory -= buffer->size;
  else if (buffer->kind != PINNED) device_credit(buffer->device, round_up(buffer->size, PAGE));
  buffer_unmap(buffer);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(address && size, INVALID_VALUE);
  TRY(capture_check_unsafe_call());
  struct buffer *buffer;
  TRY(memory_allocate(context, size, &buffer));
  *address = buffer->base;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height, unsigned element) {
  size_t size;
  REQUIRE(pitch && (element == 4 || element == 8 || element == 16), INVALID_VALUE);
  REQUIRE(width <= LARGEST_SIZE && !__builtin_mul_overflow(round_up(width, UNIT), height, &size), OUT_OF_MEMORY);
  TRY(cuMemAlloc_v2(address, size));
  *pitch = round_up(width, UNIT);
  return CUDA_SUCCESS;
}

// Managed pages can always move to the host, so they take no room from anything else.
CUresult cuMemAllocManaged(CUdeviceptr *address, size_t size, unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(address && size && (flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST), INVALID_VALUE);
  TRY(capture_check_unsafe_call());
  struct buffer *buffer = buffer_map(MANAGED, size, context->device, context);
  REQUIRE(buffer, OUT_OF_MEMORY);
  device_usage(context->device)->managed_memory += size;
  *address = buffer->base;
  return CUDA_SUCCESS;
}

// Waits for the work that may use the buffer. The lock is let go meanwhile, so it looks again.
static CUresult free_when_idle(CUdeviceptr address, unsigned kinds) {
  TRY(capture_check_unsafe_call());
  struct buffer *buffer = buffer_at(address);
  REQUIRE(buffer && buffer->base == address && kinds & 1u << buffer->kind, INVALID_VALUE);
  uint64_t id = buffer->id;
  engine_drain(buffer->object.context);
  REQUIRE(is_a(BUFFER, buffer) && buffer->id == id, INVALID_VALUE);
  memory_free(buffer);
  return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  ENTER();
  if (!address) return CUDA_SUCCESS;
  struct buffer *buffer = buffer_at(address);
  if (!buffer || !buffer->live || buffer->base != address) return free_when_idle(address, 1 << PLAIN | 1 << MANAGED);
  TRY(capture_check_unsafe_call());
  if (buffer->kind == GRAPH_OWNED) {
    graph_memory_free(buffer);
  } else {
    pool_give_back(buffer);
    pool_finish_free(buffer);
    pools_release_excess();
  }
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t size, UNUSED unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(address && size, INVALID_VALUE);
  TRY(capture_check_unsafe_call());
  struct buffer *buffer = buffer_map(PINNED, size, context->device, context);
  REQUIRE(buffer, OUT_OF_MEMORY);
  *address = (void *)buffer->base;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocHost_v2(void **address, size_t size) { return cuMemHostAlloc(address, size, 0); }

CUresult cuMemFreeHost(void *address) {
  ENTER();
  return address ? free_when_idle((CUdeviceptr)address, 1 << PINNED) : CUDA_SUCCESS;
}

CUresult cuMemHostRegister_v2(void *address, size_t size, UNUSED unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(address && size && size <= LARGEST_SIZE, INVALID_VALUE);
  REQUIRE(!buffer_overlapping((CUdeviceptr)address, size), HOST_MEMORY_ALREADY_REGISTERED);
  buffer_add(REGISTERED, (CUdeviceptr)address, size, context->device, context);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *address) {
  ENTER();
  REQUIRE(buffer_at((CUdeviceptr)address), HOST_MEMORY_NOT_REGISTERED);
  return free_when_idle((CUdeviceptr)address, 1 << REGISTERED);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *result, void *address, unsigned flags) {
  ENTER_CONTEXT();
  struct buffer *buffer = buffer_at((CUdeviceptr)address);
  REQUIRE(result && !flags && buffer && buffer_is_on_host(buffer), INVALID_VALUE);
  *result = (CUdeviceptr)address;
  return CUDA_SUCCESS;
}
