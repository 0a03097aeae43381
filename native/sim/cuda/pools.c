// Stream-ordered allocation. The card holds what a pool has reserved, whatever is in use.
#include "driver.h"

#define UNIT 512

struct CUmemPoolHandle_st {
  struct object object;
  // CU_DEVICE_CPU for a pool of host memory.
  CUdevice device;
  bool destroyed;
  uint64_t max_size, release_threshold, reserved, used, reserved_high, used_high;
  // Freed, but its stream has not come that far: it cannot be released yet, and can be handed out
  // again only for a request that fits in one piece of it.
  uint64_t freeing, largest_freeing;
};

static CUmemoryPool default_pools[MAX_GPUS], current_pools[MAX_GPUS];

static bool is_pool(CUmemoryPool pool) { return is_a(POOL, pool) && !pool->destroyed; }

static CUmemoryPool pool_new(CUdevice device) {
  CUmemoryPool pool = object_new(POOL, sizeof *pool, NULL);
  pool->device = device;
  return pool;
}

static CUmemoryPool default_pool(CUdevice device) {
  return default_pools[device] ? default_pools[device] : (default_pools[device] = pool_new(device));
}

static CUmemoryPool current_pool(CUdevice device) {
  return current_pools[device] ? current_pools[device] : default_pool(device);
}

static void trim(CUmemoryPool pool, uint64_t keep) {
  if (keep >= pool->reserved) return;
  keep = round_up(MAX(keep, pool->used + pool->freeing), POOL_STEP);
  if (keep >= pool->reserved) return;
  if (pool->device != CU_DEVICE_CPU) device_credit(pool->device, pool->reserved - keep);
  pool->reserved = keep;
}

// A destroyed pool lasts until its last buffer is freed.
static void wind_up(CUmemoryPool pool) {
  if (!pool->destroyed || pool->used || pool->freeing) return;
  trim(pool, 0);
  object_free(pool);
}

void pools_release_excess(void) {
  EACH(CUmemoryPool, pool, POOL) trim(pool, pool->release_threshold / POOL_STEP * POOL_STEP);
}

void pool_give_back(struct buffer *buffer) {
  buffer->live = false;
  if (!buffer->pool->freeing || buffer->size > buffer->pool->largest_freeing) buffer->pool->largest_freeing = buffer->size;
  buffer->pool->used -= round_up(buffer->size, UNIT);
  buffer->pool->freeing += round_up(buffer->size, UNIT);
}

void pool_finish_free(struct buffer *buffer) {
  buffer->pool->freeing -= round_up(buffer->size, UNIT);
  wind_up(buffer->pool);
  buffer_unmap(buffer);
}

static CUresult grow(CUmemoryPool pool, uint64_t needed) {
  if (needed <= pool->reserved) return CUDA_SUCCESS;
  REQUIRE(!pool->max_size || needed <= round_up(pool->max_size, POOL_STEP), OUT_OF_MEMORY);
  if (pool->device != CU_DEVICE_CPU) TRY(device_charge(pool->device, needed - pool->reserved));
  pool->reserved = needed;
  pool->reserved_high = MAX(pool->reserved_high, needed);
  return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream) {
  struct buffer *buffer;
  REQUIRE(address && is_pool(pool), INVALID_VALUE);
  REQUIRE(size <= LARGEST_SIZE, OUT_OF_MEMORY);
  TRY(capture_check_legacy_use(stream));
  *address = 0;
  if (!size) return CUDA_SUCCESS;
  if (stream->capture) {
    CUgraphNode graph_node;
    REQUIRE(device_exists(pool->device), NOT_SUPPORTED);
    TRY(capture_node(stream, CU_GRAPH_NODE_TYPE_MEM_ALLOC, &graph_node));
    if (graph_place_allocation(graph_node, pool->device, size)) return capture_refuse(stream, CUDA_ERROR_OUT_OF_MEMORY);
    *address = graph_node->buffer->base;
    return CUDA_SUCCESS;
  }
  uint64_t in_the_way = size > pool->largest_freeing ? MIN(pool->freeing, pool->reserved - pool->used) : 0;
  TRY(grow(pool, round_up(pool->used + in_the_way + size, POOL_STEP)));
  REQUIRE(buffer = buffer_map(POOLED, size, pool->device, NULL), OUT_OF_MEMORY);
  buffer->pool = pool;
  buffer->live = true;
  pool->used += round_up(size, UNIT);
  pool->used_high = MAX(pool->used_high, pool->used);
  *address = buffer->base;
  return CUDA_SUCCESS;
}

WITH_PER_THREAD_TWIN(cuMemAllocAsync, _ptsz, (CUdeviceptr *address, size_t size, CUstream handle), address, size, handle) {
  ENTER_STREAM(handle);
  return allocate(address, size, current_pool(stream->object.context->device), stream);
}

WITH_PER_THREAD_TWIN(cuMemAllocFromPoolAsync, _ptsz,
                     (CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream handle),
                     address, size, pool, handle) {
  ENTER_STREAM(handle);
  return allocate(address, size, pool, stream);
}

WITH_PER_THREAD_TWIN(cuMemFreeAsync, _ptsz, (CUdeviceptr address, CUstream handle), address, handle) {
  ENTER_STREAM(handle);
  if (!address) return CUDA_SUCCESS;
  struct buffer *buffer = buffer_at(address);
  REQUIRE(buffer && buffer->base == address, INVALID_VALUE);
  TRY(capture_check_legacy_use(stream));
  if (stream->capture) {
    CUgraphNode graph_node;
    REQUIRE(buffer->kind == GRAPH_OWNED, INVALID_VALUE);
    TRY(capture_node(stream, CU_GRAPH_NODE_TYPE_MEM_FREE, &graph_node));
    (graph_node->buffer = buffer)->references++;
    return CUDA_SUCCESS;
  }
  REQUIRE(buffer->live || buffer->kind == PLAIN, INVALID_VALUE);
  if (buffer->kind == POOLED) {
    pool_give_back(buffer);
    return stream_submit(stream, &(struct work){.kind = FREE_POOLED, .buffer = buffer});
  }
  if (buffer->kind == GRAPH_OWNED) {
    graph_memory_free(buffer);
    return CUDA_SUCCESS;
  }
  engine_wait(stream_end(stream));
  REQUIRE(buffer == buffer_at(address), INVALID_VALUE);
  memory_free(buffer);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *result, const CUmemPoolProps *properties) {
  ENTER();
  REQUIRE(result && properties && properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED, INVALID_VALUE);
  CUmemLocation location = properties->location;
  bool on_host = location.type == CU_MEM_LOCATION_TYPE_HOST || location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  REQUIRE(on_host || (location.type == CU_MEM_LOCATION_TYPE_DEVICE && device_exists(location.id)), INVALID_VALUE);
  *result = pool_new(on_host ? CU_DEVICE_CPU : location.id);
  (*result)->max_size = MIN(properties->maxSize, LARGEST_SIZE);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  ENTER();
  REQUIRE(is_pool(pool), INVALID_VALUE);
  if (pool->device != CU_DEVICE_CPU) {
    REQUIRE(pool != default_pools[pool->device], INVALID_VALUE);
    if (pool == current_pools[pool->device]) current_pools[pool->device] = NULL;
  }
  pool->destroyed = true;
  wind_up(pool);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep) {
  ENTER();
  REQUIRE(is_pool(pool), INVALID_VALUE);
  trim(pool, keep);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  ENTER();
  REQUIRE(is_pool(pool) && value, INVALID_VALUE);
  cuuint64_t *size = value;
  switch (attribute) {
  case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: *size = pool->release_threshold; break;
  case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: *size = pool->reserved; break;
  case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: *size = pool->reserved_high; break;
  case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: *size = pool->used; break;
  case CU_MEMPOOL_ATTR_USED_MEM_HIGH: *size = pool->used_high; break;
  case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
  case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
  case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: *(int *)value = 1; break;
  default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  ENTER();
  REQUIRE(is_pool(pool) && value, INVALID_VALUE);
  switch (attribute) {
  case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: pool->release_threshold = *(cuuint64_t *)value; break;
  case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: pool->reserved_high = pool->reserved; break;
  case CU_MEMPOOL_ATTR_USED_MEM_HIGH: pool->used_high = pool->used; break;
  case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
  case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
  case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: break;
  default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *result, CUdevice device) {
  ENTER();
  REQUIRE(result, INVALID_VALUE);
  REQUIRE(device_exists(device), INVALID_DEVICE);
  *result = default_pool(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool *result, CUdevice device) {
  ENTER();
  REQUIRE(result && device_exists(device), INVALID_VALUE);
  *result = current_pool(device);
  return CUDA_SUCCESS;
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  ENTER();
  REQUIRE(device_exists(device) && is_pool(pool) && pool->device == device, INVALID_VALUE);
  current_pools[device] = pool;
  return CUDA_SUCCESS;
}
