#include "buffers.h"

#include <search.h>
#include <stdlib.h>

#include "hooks.h"
#include "memory/hooks.h"
#include "process.h"
#include "slabs.h"

atomic_size_t aq_buffer_count;
static void *by_address;
static struct aq_buffer *newest;
static _Atomic uint32_t peers[AQ_MAX_GPUS];

/* Buffers that have been freed, and whose work nobody has waited for yet. During a capture nobody can. */
static struct parked {
    CUdeviceptr address;
    uint64_t id;
    struct parked *next;
} *_Atomic parked[AQ_MAX_GPUS];

bool aq_swaps_on(struct aq_gpu *gpu) { return aq_elastic && gpu && aq_join(gpu) && aq_own_member(&gpu->file); }

bool aq_list_buffer(struct aq_buffer *buffer) {
    if (!tsearch(buffer, &by_address, aq_compare_ranges)) return false;
    buffer->id = aq_new_id();
    if ((buffer->next = newest)) newest->previous = buffer;
    newest = buffer;
    aq_buffer_count++;
    return true;
}

struct aq_buffer *aq_buffer_at(CUdeviceptr address) {
    struct aq_buffer **found = tfind(&(struct aq_range){address, 1}, &by_address, aq_compare_ranges);
    return found ? *found : NULL;
}

struct aq_buffer *aq_first_buffer(void) { return newest; }

static void give_back(struct aq_buffer *buffer) {
    if (buffer->slab) {
        aq_give_to_slab(buffer->slab, buffer->range.base, buffer->capacity);
    } else if (buffer->block) {
        aq_drop_block(buffer->block);
    } else {
        aq_cuda.cuMemUnmap(buffer->imported.base, buffer->imported.size);
        aq_cuda.cuMemAddressFree(buffer->imported.base, buffer->imported.size);
    }
    free(buffer);
}

void aq_delete_buffer(struct aq_buffer *buffer) {
    if (buffer->pool) buffer->leave_pool(buffer);
    tdelete(buffer, &by_address, aq_compare_ranges);
    *(buffer->previous ? &buffer->previous->next : &newest) = buffer->next;
    if (buffer->next) buffer->next->previous = buffer->previous;
    aq_buffer_count--;
    give_back(buffer);
}

static CUresult admit(struct aq_block *block, uint32_t devices, CUdeviceptr *base) {
    struct aq_mapping *mapping;
    CUresult status = aq_whole_mapping(block, &mapping);
    for (CUdevice device = 0; device < aq_device_count && !status; device++)
        if ((devices & ~mapping->writers) >> device & 1) status = aq_set_access(mapping, device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
    if (!status) *base = mapping->range.base;
    return status;
}

CUresult aq_admit_peer(struct aq_gpu *gpu, CUdevice peer) {
    CUresult status = CUDA_SUCCESS;
    peers[gpu->device] |= 1u << peer;
    for (struct aq_buffer *buffer = newest; buffer && !status; buffer = buffer->next)
        if (buffer->gpu == gpu && buffer->block) status = admit(buffer->block, 1u << peer, &(CUdeviceptr){0});
    return status;
}

CUresult aq_peer_enabled(CUresult status, CUcontext peer) {
    struct aq_gpu *own = status == CUDA_SUCCESS && aq_elastic ? aq_current_gpu() : NULL;
    if (!own || aq_cuda.cuCtxPushCurrent_v2(peer) != CUDA_SUCCESS) return status;
    struct aq_gpu *other = aq_current_gpu();
    aq_cuda.cuCtxPopCurrent_v2(&peer);
    pthread_mutex_lock(&aq_blocks_lock);
    if (other) status = aq_admit_peer(other, own->device);
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

/* Shareable where the GPU allows it, so that CUDA IPC can be stood in for later. */
static CUmemAllocationProp properties_for(const struct aq_gpu *gpu) {
    int shareable = 0;
    aq_cuda.cuDeviceGetAttribute(&shareable, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, gpu->device);
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = shareable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
                                 .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->device}};
}

/* Gives the buffer a block of its own, or a place in a new slab. On success it returns with the lock held. */
static CUresult place_in_new_block(struct aq_buffer *buffer, bool small, bool report) {
    struct aq_gpu *gpu = buffer->gpu;
    /* Near the limit a slab is no larger than it has to be, so that what is reported free can be allocated. */
    int64_t size = small && aq_reserve_movable(gpu, AQ_SLAB, false) ? AQ_SLAB : 0;
    if (!size && !aq_reserve_movable(gpu, size = aq_round_up(buffer->range.size, AQ_BLOCK), report)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUmemAllocationProp properties = properties_for(gpu);
    CUresult status = aq_new_block(gpu, size, &properties, AQ_IN_PIECES, &buffer->block);
    if (status) return status;
    pthread_mutex_lock(&aq_blocks_lock);
    status = admit(buffer->block, peers[gpu->device], &buffer->range.base);
    if (!status && small && !aq_add_slab(buffer->block, buffer->range.base)) status = CUDA_ERROR_OUT_OF_MEMORY;
    if (!status && small) buffer->slab = aq_carve(gpu, buffer->capacity, &buffer->range.base, &buffer->block);
    if (!status) return status;
    aq_drop_block(buffer->block);
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

CUresult aq_new_buffer(struct aq_gpu *gpu, size_t size, CUcontext context, bool report, struct aq_buffer **out) {
    struct aq_buffer *buffer = malloc(sizeof *buffer);
    if (!buffer) return CUDA_ERROR_OUT_OF_MEMORY;
    bool small = size <= AQ_LARGEST_IN_SLAB;
    *buffer = (struct aq_buffer){.range.size = size, .capacity = aq_round_up(size, small ? AQ_UNIT : AQ_BLOCK), .gpu = gpu, .context = context};
    CUstreamCaptureMode mode = aq_relax_capture();
    CUresult status = CUDA_SUCCESS;
    pthread_mutex_lock(&aq_blocks_lock);
    if (!small || !(buffer->slab = aq_carve(gpu, buffer->capacity, &buffer->range.base, &buffer->block))) {
        pthread_mutex_unlock(&aq_blocks_lock);
        if ((status = place_in_new_block(buffer, small, report))) return aq_restore_capture(mode), free(buffer), status;
    }
    if (aq_list_buffer(buffer))
        *out = buffer;
    else
        give_back(buffer), status = CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_unlock(&aq_blocks_lock);
    aq_restore_capture(mode);
    return status;
}

static CUresult allocate(struct aq_gpu *gpu, CUdeviceptr *out, size_t size) {
    CUcontext context = NULL;
    struct aq_buffer *buffer;
    aq_cuda.cuCtxGetCurrent(&context);
    aq_sweep_buffers(gpu);
    CUresult status = aq_new_buffer(gpu, size, context, true, &buffer);
    if (!status) *out = buffer->range.base;
    return status;
}

CUresult aq_swap_allocate(AQ_REAL(cuMemAlloc_v2) real, CUdeviceptr *out, size_t size) {
    struct aq_gpu *gpu = out && size ? aq_current_gpu() : NULL;
    return aq_swaps_on(gpu) ? AQ_RESIDENT(allocate(gpu, out, size)) : aq_allocate_plain(real, out, size);
}

CUresult aq_swap_allocate_pitched(AQ_REAL(cuMemAllocPitch_v2) real, CUdeviceptr *out, size_t *pitch, size_t width,
                                  size_t height, unsigned element) {
    size_t row = (size_t)aq_round_up(width, AQ_UNIT), size = 0;
    bool sound = out && pitch && (element == 4 || element == 8 || element == 16) && !__builtin_mul_overflow(row, height, &size) && size;
    struct aq_gpu *gpu = aq_elastic && sound ? aq_current_gpu() : NULL;
    if (!aq_swaps_on(gpu)) return aq_allocate_pitched(real, out, pitch, width, height, element);
    *pitch = row;
    return AQ_RESIDENT(allocate(gpu, out, size));
}

static void park(struct aq_gpu *gpu, struct parked *list) {
    for (struct parked *entry; (entry = list);) {
        list = entry->next;
        entry->next = parked[gpu->device];
        parked[gpu->device] = entry;
    }
}

/* Frees wait for the work that may use them, as the driver's do. A context may end meanwhile and take its buffers. */
void aq_sweep_buffers(struct aq_gpu *gpu) {
    if (!parked[gpu->device]) return;
    CUstreamCaptureMode mode = aq_relax_capture();
    pthread_mutex_lock(&aq_blocks_lock);
    struct parked *list = atomic_exchange(&parked[gpu->device], NULL);
    pthread_mutex_unlock(&aq_blocks_lock);
    bool idle = aq_synchronise(peers[gpu->device] ? NULL : gpu);
    pthread_mutex_lock(&aq_blocks_lock);
    if (!idle) park(gpu, list);
    for (struct parked *entry; idle && (entry = list); free(entry)) {
        struct aq_buffer *buffer = aq_buffer_at(entry->address);
        if (buffer && buffer->id == entry->id) aq_delete_buffer(buffer);
        list = entry->next;
    }
    pthread_mutex_unlock(&aq_blocks_lock);
    aq_restore_capture(mode);
}

/* It needs no memory on the card, so a program that is ending does not come back first. */
CUresult aq_swap_free(AQ_REAL(cuMemFree_v2) real, CUdeviceptr address) {
    pthread_mutex_lock(&aq_blocks_lock);
    struct aq_buffer *buffer = aq_buffer_at(address);
    bool valid = buffer && buffer->range.base == address && buffer->block && !buffer->freed;
    struct aq_gpu *gpu = valid ? buffer->gpu : NULL;
    struct parked *entry = valid ? malloc(sizeof *entry) : NULL;
    if (entry) {
        *entry = (struct parked){address, buffer->id, NULL};
        buffer->freed = true;
        park(gpu, entry);
    }
    pthread_mutex_unlock(&aq_blocks_lock);
    if (!buffer) return aq_free_buffer(real, address);
    if (!entry) return valid ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
    aq_sweep_buffers(gpu);
    return CUDA_SUCCESS;
}

void aq_end_buffers(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    for (struct aq_buffer *buffer = newest, *next; buffer; buffer = next) {
        next = buffer->next;
        if (buffer->gpu == gpu && buffer->context && has_ended(buffer->context, ended)) aq_delete_buffer(buffer);
    }
}
