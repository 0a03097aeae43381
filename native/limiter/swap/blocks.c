#include "blocks.h"

#include <search.h>
#include <stdlib.h>

#include "host.h"
#include "memory/ledger.h"

/* Room that a neighbour's death has freed takes the driver a moment to hand out. */
#define CREATION_PATIENCE AQ_SECOND

pthread_mutex_t aq_blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static struct aq_block *newest[AQ_MAX_GPUS];
static void *mappings;
struct aq_copier aq_copiers[AQ_MAX_GPUS];

int aq_compare_ranges(const void *left, const void *right) {
    const struct aq_range *a = left, *b = right;
    return a->base + a->size <= b->base ? -1 : b->base + b->size <= a->base;
}

struct aq_mapping *aq_mapping_at(CUdeviceptr address) {
    struct aq_mapping **found = tfind(&(struct aq_range){address, 1}, &mappings, aq_compare_ranges);
    return found ? *found : NULL;
}

bool aq_has_mapping_in(struct aq_range range) { return tfind(&range, &mappings, aq_compare_ranges); }

uint64_t aq_new_id(void) {
    static uint64_t last = (uint64_t)1 << 62;
    return ++last;
}

struct aq_block *aq_first_block(const struct aq_gpu *gpu) { return newest[gpu->device]; }

/* Where the mapping shows the piece, and from which of its bytes on. The size is 0 if it is not there now. */
static struct aq_range window(const struct aq_mapping *mapping, const struct aq_piece *piece, int64_t *skipped) {
    int64_t start = aq_max(mapping->offset, piece->offset);
    int64_t end = aq_min(mapping->offset + (int64_t)mapping->range.size, piece->offset + piece->size);
    if (skipped) *skipped = start - piece->offset;
    uint64_t size = piece->handle ? (uint64_t)aq_max(end - start, 0) : 0;
    return (struct aq_range){mapping->range.base + (uint64_t)(start - mapping->offset), size};
}

static CUmemAccessDesc access_of(CUdevice device, CUmemAccess_flags flags) {
    return (CUmemAccessDesc){.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}, .flags = flags};
}

static CUresult show(const struct aq_mapping *mapping, const struct aq_piece *piece) {
    int64_t skipped;
    struct aq_range range = window(mapping, piece, &skipped);
    if (!range.size) return CUDA_SUCCESS;
    CUmemAccessDesc access[AQ_MAX_GPUS];
    size_t count = 0;
    for (CUdevice device = 0; device < AQ_MAX_GPUS; device++) {
        bool writes = mapping->writers >> device & 1;
        if (mapping->readers >> device & 1)
            access[count++] = access_of(device, writes ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ);
    }
    CUresult status = aq_cuda.cuMemMap(range.base, range.size, (size_t)skipped, piece->handle, 0);
    if (status || !count) return status;
    if ((status = aq_cuda.cuMemSetAccess(range.base, range.size, access, count))) aq_cuda.cuMemUnmap(range.base, range.size);
    return status;
}

static void hide(const struct aq_mapping *mapping, const struct aq_piece *piece) {
    struct aq_range range = window(mapping, piece, NULL);
    if (range.size) aq_cuda.cuMemUnmap(range.base, range.size);
}

/* Takes it out of the mappings that come before `end`. */
static void release(struct aq_block *block, struct aq_piece *piece, const struct aq_mapping *end) {
    for (const struct aq_mapping *mapping = block->mappings; mapping != end; mapping = mapping->next) hide(mapping, piece);
    aq_cuda.cuMemRelease(piece->handle);
    piece->handle = 0;
}

CUresult aq_attach_piece(struct aq_block *block, struct aq_piece *piece) {
    CUresult status = aq_cuda.cuMemCreate(&piece->handle, (size_t)piece->size, &block->properties, 0);
    if (status) piece->handle = 0;
    for (const struct aq_mapping *mapping = block->mappings; mapping && !status; mapping = mapping->next)
        if ((status = show(mapping, piece))) release(block, piece, mapping);
    return status;
}

void aq_detach_piece(struct aq_block *block, struct aq_piece *piece) {
    /* Shown as under way, so that nobody counts on the room before the driver has it. */
    aq_commit(block->gpu, -piece->size, -piece->size, false);
    release(block, piece, NULL);
    aq_commit(block->gpu, piece->size, 0, false);
    aq_count_movable(block->gpu, block->pinned ? 0 : -piece->size, 0);
}

static CUresult attach_all(struct aq_block *block) {
    CUresult status = CUDA_SUCCESS;
    int64_t give_up = aq_now() + CREATION_PATIENCE;
    for (struct aq_piece *piece = block->pieces; piece < block->pieces + block->piece_count && !status; piece++)
        while ((status = aq_attach_piece(block, piece)) == CUDA_ERROR_OUT_OF_MEMORY && aq_now() < give_up) aq_sleep(5 * AQ_MS);
    for (size_t index = 0; index < block->piece_count && status; index++)
        if (block->pieces[index].handle) release(block, &block->pieces[index], NULL);
    return status;
}

CUresult aq_new_block(struct aq_gpu *gpu, int64_t size, const CUmemAllocationProp *properties, enum aq_shape shape,
                      struct aq_block **out) {
    int64_t step = shape == AQ_IN_ONE ? size : AQ_PIECE;
    size_t count = (size_t)((size + step - 1) / step);
    struct aq_block *block = calloc(1, sizeof *block + count * sizeof *block->pieces);
    if (block) *block = (struct aq_block){.gpu = gpu, .properties = *properties, .size = size, .references = 1, .piece_count = count};
    for (int64_t offset = 0; block && offset < size; offset += step)
        block->pieces[offset / step] = (struct aq_piece){.offset = offset, .size = aq_min(step, size - offset)};
    CUresult status = block ? attach_all(block) : CUDA_ERROR_OUT_OF_MEMORY;
    aq_commit(gpu, size, status ? 0 : size, false);
    if (status) return aq_count_movable(gpu, -size, 0), free(block), status;

    pthread_mutex_lock(&aq_blocks_lock);
    block->id = aq_new_id();
    if ((block->next = newest[gpu->device])) block->next->previous = block;
    *out = newest[gpu->device] = block;
    pthread_mutex_unlock(&aq_blocks_lock);
    return CUDA_SUCCESS;
}

void aq_drop_block(struct aq_block *block) {
    if (--block->references > 0) return;
    aq_finish_arrivals(block->gpu);
    for (struct aq_piece *piece = block->pieces; piece < block->pieces + block->piece_count; piece++) {
        if (piece->handle)
            aq_detach_piece(block, piece);
        else
            aq_count_movable(block->gpu, 0, -piece->size);
        aq_give_host_memory(piece->copy);
    }
    while (block->mappings) aq_unmap_block(block->mappings);
    if (block->pinned) aq_note_possible_growth(); /* whoever shares it may keep it alive */
    *(block->previous ? &block->previous->next : &newest[block->gpu->device]) = block->next;
    if (block->next) block->next->previous = block->previous;
    free(block);
}

bool aq_pin_block(struct aq_block *block) {
    return block->pinned || (block->pinned = aq_make_immovable(block->gpu, block->size));
}

CUresult aq_map_block(struct aq_block *block, struct aq_range range, int64_t offset, struct aq_mapping **out) {
    struct aq_mapping *mapping = malloc(sizeof *mapping), **entered = NULL;
    if (mapping) *mapping = (struct aq_mapping){.range = range, .block = block, .offset = offset, .next = block->mappings};
    if (mapping) entered = tsearch(mapping, &mappings, aq_compare_ranges);
    if (!entered || *entered != mapping) return free(mapping), entered ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_OUT_OF_MEMORY;
    for (size_t index = 0; index < block->piece_count; index++) {
        CUresult status = show(mapping, &block->pieces[index]);
        if (!status) continue;
        while (index-- > 0) hide(mapping, &block->pieces[index]);
        tdelete(mapping, &mappings, aq_compare_ranges);
        return free(mapping), status;
    }
    *out = block->mappings = mapping;
    return CUDA_SUCCESS;
}

CUresult aq_set_access(struct aq_mapping *mapping, CUdevice device, CUmemAccess_flags flags) {
    if (device < 0 || device >= AQ_MAX_GPUS) return CUDA_ERROR_INVALID_DEVICE;
    CUmemAccessDesc access = access_of(device, flags);
    aq_finish_arrivals(mapping->block->gpu);
    for (size_t index = 0; index < mapping->block->piece_count; index++) {
        struct aq_range range = window(mapping, &mapping->block->pieces[index], NULL);
        CUresult status = range.size ? aq_cuda.cuMemSetAccess(range.base, range.size, &access, 1) : CUDA_SUCCESS;
        if (status) return status;
    }
    uint32_t bit = 1u << device;
    mapping->readers = (mapping->readers & ~bit) | (flags != CU_MEM_ACCESS_FLAGS_PROT_NONE ? bit : 0);
    mapping->writers = (mapping->writers & ~bit) | (flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? bit : 0);
    return CUDA_SUCCESS;
}

CUresult aq_whole_mapping(struct aq_block *block, struct aq_mapping **out) {
    for (*out = block->mappings; *out; *out = (*out)->next)
        if ((*out)->range.size == (uint64_t)block->size && (*out)->writers >> block->gpu->device & 1) return CUDA_SUCCESS;
    struct aq_range range = {0, (uint64_t)block->size};
    CUresult status = aq_cuda.cuMemAddressReserve(&range.base, range.size, 0, 0, 0);
    if (status) return status;
    if ((status = aq_map_block(block, range, 0, out))) return aq_cuda.cuMemAddressFree(range.base, range.size), status;
    (*out)->ours = true;
    if ((status = aq_set_access(*out, block->gpu->device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE))) aq_unmap_block(*out);
    return status;
}

void aq_unmap_block(struct aq_mapping *mapping) {
    struct aq_block *block = mapping->block;
    aq_finish_arrivals(block->gpu);
    for (size_t index = 0; index < block->piece_count; index++) hide(mapping, &block->pieces[index]);
    if (mapping->ours) aq_cuda.cuMemAddressFree(mapping->range.base, mapping->range.size);
    struct aq_mapping **link = &block->mappings;
    while (*link != mapping) link = &(*link)->next;
    *link = mapping->next;
    tdelete(mapping, &mappings, aq_compare_ranges);
    free(mapping);
}

void aq_drop_host_copy(struct aq_piece *piece) {
    aq_give_host_memory(piece->copy);
    piece->copy = NULL;
}

bool aq_has_arrivals(const struct aq_gpu *gpu) { return aq_copiers[gpu->device].arriving; }

CUresult aq_finish_arrivals(struct aq_gpu *gpu) {
    struct aq_copier *copier = &aq_copiers[gpu->device];
    if (!copier->arriving) return copier->loss;
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_cuda.cuCtxPushCurrent_v2(copier->context);
    /* A wait for the stream would keep a core busy. */
    CUresult status = aq_cuda.cuEventRecord(copier->copied[0], copier->stream) ?: aq_cuda.cuEventSynchronize(copier->copied[0]);
    aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    aq_restore_capture(mode);
    for (struct aq_block *block = aq_first_block(gpu); block; block = block->next)
        for (struct aq_piece *piece = block->pieces; !block->pinned && piece < block->pieces + block->piece_count; piece++)
            if (piece->handle) aq_drop_host_copy(piece);
    copier->loss = copier->loss ?: status;
    copier->arriving = false;
    return copier->loss;
}
