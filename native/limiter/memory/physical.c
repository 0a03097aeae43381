/* Virtual memory management. An allocation lives until it is both released and unmapped. */
#include "hooks.h"
#include "process.h"
#include "table.h"

/* Held across the driver's calls, none of which waits for the GPU's work, because a handle or an
 * address can be given out again as soon as it is free. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct aq_table allocations, mappings;

static void add_reference(uint64_t handle) {
    struct aq_entry *allocation = aq_table_find(&allocations, handle);
    if (allocation) allocation->references++;
}

static void drop_reference(uint64_t handle) {
    struct aq_entry *allocation = aq_table_find(&allocations, handle);
    if (!allocation || --allocation->references > 0) return;
    aq_commit(allocation->gpu, 0, -allocation->bytes, false);
    aq_table_remove(&allocations, allocation);
    aq_note_possible_growth(); /* an exported descriptor may keep it alive */
}

CUresult aq_create_physical(AQ_REAL(cuMemCreate) real, CUmemGenericAllocationHandle *out, size_t size,
                            const CUmemAllocationProp *properties, unsigned long long flags) {
    /* The request names the GPU. There may be no current context, and host memory is not ours to charge. */
    bool on_device = properties && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
    struct aq_gpu *gpu = on_device ? aq_gpu_of_device(properties->location.id) : NULL;
    if (!gpu) return real(out, size, properties, flags);
    int64_t bytes = aq_round_up(size, 1);
    if (!aq_reserve(gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;

    pthread_mutex_lock(&lock);
    CUresult status = real(out, size, properties, flags);
    struct aq_entry *allocation = status == CUDA_SUCCESS ? aq_table_add(&allocations, *out) : NULL;
    if (allocation) *allocation = (struct aq_entry){*out, gpu, .bytes = bytes, .references = 1};
    aq_commit(gpu, bytes, allocation ? bytes : 0, false);
    pthread_mutex_unlock(&lock);
    return status;
}

CUresult aq_release_physical(AQ_REAL(cuMemRelease) real, CUmemGenericAllocationHandle handle) {
    if (!aq_limiting()) return real(handle);
    pthread_mutex_lock(&lock);
    CUresult status = real(handle);
    if (status == CUDA_SUCCESS) drop_reference(handle);
    pthread_mutex_unlock(&lock);
    return status;
}

CUresult aq_retain_physical(AQ_REAL(cuMemRetainAllocationHandle) real, CUmemGenericAllocationHandle *out,
                            void *address) {
    if (!aq_limiting()) return real(out, address);
    pthread_mutex_lock(&lock);
    CUresult status = real(out, address);
    if (status == CUDA_SUCCESS) add_reference(*out);
    pthread_mutex_unlock(&lock);
    return status;
}

CUresult aq_map_physical(AQ_REAL(cuMemMap) real, CUdeviceptr address, size_t size, size_t offset,
                         CUmemGenericAllocationHandle handle, unsigned long long flags) {
    if (!aq_limiting()) return real(address, size, offset, handle, flags);
    pthread_mutex_lock(&lock);
    CUresult status = real(address, size, offset, handle, flags);
    bool charged = status == CUDA_SUCCESS && aq_table_find(&allocations, handle);
    struct aq_entry *mapping = charged ? aq_table_add(&mappings, address) : NULL;
    if (mapping) {
        *mapping = (struct aq_entry){address, .owner = handle, .bytes = (int64_t)size};
        add_reference(handle);
    }
    pthread_mutex_unlock(&lock);
    return status;
}

CUresult aq_unmap_physical(AQ_REAL(cuMemUnmap) real, CUdeviceptr address, size_t size) {
    if (!aq_limiting()) return real(address, size);
    pthread_mutex_lock(&lock);
    CUresult status = real(address, size);
    /* One call may cover many mappings, with host memory or nothing between them. */
    for (uint64_t offset = 0; status == CUDA_SUCCESS && offset < size && mappings.count;) {
        struct aq_entry *mapping = aq_table_find(&mappings, address + offset);
        offset += (uint64_t)(mapping ? mapping->bytes : AQ_BLOCK);
        if (!mapping) continue;
        drop_reference(mapping->owner);
        aq_table_remove(&mappings, mapping);
    }
    pthread_mutex_unlock(&lock);
    return status;
}
