#include "moves.h"

#include "blocks.h"
#include "contexts.h"
#include "deference.h"
#include "host.h"
#include "loans.h"
#include "memory/ledger.h"

static void end_copying(struct aq_gpu *gpu) {
    struct aq_copier *copier = &aq_copiers[gpu->device];
    if (!copier->retained) return aq_return_context();
    aq_finish_arrivals(gpu);
    aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    aq_cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
    copier->context = NULL;
    copier->retained = false;
}

/* Makes a context current, in which the copier has its stream. */
static CUresult begin_copying(struct aq_gpu *gpu, bool at_any_cost) {
    struct aq_copier *copier = &aq_copiers[gpu->device];
    CUcontext context = aq_borrow_context(gpu, copier->context);
    CUresult status = CUDA_SUCCESS;
    if (!context) {
        if (!at_any_cost) return CUDA_ERROR_INVALID_CONTEXT;
        if ((status = aq_cuda.cuDevicePrimaryCtxRetain(&context, gpu->device))) return status;
        aq_cuda.cuCtxPushCurrent_v2(context);
        copier->retained = true;
    }
    if (context == copier->context) return CUDA_SUCCESS;
    status = aq_cuda.cuStreamCreate(&copier->stream, CU_STREAM_NON_BLOCKING);
    for (int index = 0; index < AQ_IN_FLIGHT && !status; index++)
        status = aq_cuda.cuEventCreate(&copier->copied[index], CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
    copier->context = status ? NULL : context;
    if (status) end_copying(gpu);
    return status;
}

static CUresult copy(struct aq_block *block, const struct aq_piece *piece, bool to_host) {
    CUstream stream = aq_copiers[block->gpu->device].stream;
    struct aq_mapping *mapping;
    CUresult status = aq_whole_mapping(block, &mapping);
    CUdeviceptr address = status ? 0 : mapping->range.base + (uint64_t)piece->offset;
    for (const struct aq_extent *part = piece->copy; part && !status; part = part->next) {
        for (int64_t done = 0, size; done < part->size && !status; done += size, address += (uint64_t)size) {
            size = aq_make_way(block->gpu, stream, part->size - done);
            status = to_host ? aq_cuda.cuMemcpyDtoHAsync_v2(part->start + done, address, (size_t)size, stream)
                             : aq_cuda.cuMemcpyHtoDAsync_v2(address, part->start + done, (size_t)size, stream);
        }
    }
    return status;
}

struct place {
    struct aq_block *block;
    struct aq_piece *piece;
};

/* The next piece that may move, after `place` or from the start. */
static bool advance(const struct aq_gpu *gpu, struct place *place) {
    if (place->block && ++place->piece < place->block->pieces + place->block->piece_count) return true;
    struct aq_block *block = place->block ? place->block->next : aq_first_block(gpu);
    while (block && block->pinned) block = block->next;
    *place = (struct place){block, block ? block->pieces : NULL};
    return block;
}

static bool depart(struct aq_gpu *gpu, struct place place, CUevent copied) {
    struct aq_copier *copier = &aq_copiers[gpu->device];
    if (!(place.piece->copy = aq_take_host_memory(gpu, place.piece->size))) return false;
    if (!copy(place.block, place.piece, true) && !aq_cuda.cuEventRecord(copied, copier->stream)) return true;
    aq_cuda.cuStreamSynchronize(copier->stream);
    aq_drop_host_copy(place.piece);
    return false;
}

/* A piece leaves the card only once its copy is known to be complete. */
static int64_t complete_departure(struct aq_gpu *gpu, struct place place, CUevent copied) {
    if (aq_cuda.cuEventSynchronize(copied) != CUDA_SUCCESS) return aq_drop_host_copy(place.piece), 0;
    aq_count_movable(gpu, 0, place.piece->size);
    aq_detach_piece(place.block, place.piece);
    return place.piece->size;
}

int64_t aq_move_out(struct aq_gpu *gpu, int64_t bytes, void (*progress)(void)) {
    if (aq_finish_arrivals(gpu) || begin_copying(gpu, false)) return 0;
    CUevent *copied = aq_copiers[gpu->device].copied;
    struct place flying[AQ_IN_FLIGHT];
    size_t started = 0, ended = 0;
    int64_t moved = 0;
    /* A block that must stay in one piece can be far larger than what is asked for, so it goes last. */
    for (int pass = 0; pass < 2; pass++) {
        for (struct place place = {0}; bytes > 0 && advance(gpu, &place);) {
            if (!place.piece->handle || place.piece->copy || (!pass && place.piece->size > bytes + AQ_PIECE)) continue;
            if (started - ended == AQ_IN_FLIGHT) {
                moved += complete_departure(gpu, flying[ended % AQ_IN_FLIGHT], copied[ended % AQ_IN_FLIGHT]);
                ended++;
            }
            bool departed = depart(gpu, place, copied[started % AQ_IN_FLIGHT]);
            if (departed) flying[started++ % AQ_IN_FLIGHT] = place;
            bytes = departed ? bytes - place.piece->size : 0;
            progress();
        }
    }
    for (; ended < started; ended++) moved += complete_departure(gpu, flying[ended % AQ_IN_FLIGHT], copied[ended % AQ_IN_FLIGHT]);
    end_copying(gpu);
    return moved;
}

static bool fits(struct place place, int64_t room) { return !place.piece->handle && place.piece->size <= room; }

/* Counts `bytes` as on the card and no longer on the host, or with a negative figure the other way. */
static void claim(struct aq_gpu *gpu, int64_t bytes) {
    aq_commit(gpu, -bytes, 0, false);
    aq_count_movable(gpu, bytes, -bytes);
}

CUresult aq_move_in(struct aq_gpu *gpu, int64_t room, int64_t *moved, void (*progress)(void)) {
    int64_t claimed = 0;
    for (struct place place = {0}; advance(gpu, &place);) claimed += fits(place, room - claimed) ? place.piece->size : 0;
    CUresult status = claimed ? begin_copying(gpu, true) : CUDA_ERROR_OUT_OF_MEMORY;
    if (status) return status == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : status;
    struct aq_copier *copier = &aq_copiers[gpu->device];
    claim(gpu, claimed);
    if (!aq_loan_stands(gpu)) status = CUDA_ERROR_OUT_OF_MEMORY;
    for (struct place place = {0}; !status && claimed && advance(gpu, &place);) {
        struct aq_mapping *mapping;
        if (!fits(place, claimed)) continue;
        /* The mapping comes first: making it waits for arrivals, which would take this piece for one. */
        if ((status = aq_whole_mapping(place.block, &mapping) ?: aq_attach_piece(place.block, place.piece))) break;
        aq_commit(gpu, place.piece->size, place.piece->size, false);
        claimed -= place.piece->size;
        *moved += place.piece->size;
        copier->arriving = true;
        if ((status = copy(place.block, place.piece, false))) copier->loss = status;
        progress();
    }
    claim(gpu, -claimed);
    end_copying(gpu);
    return copier->loss ?: status == CUDA_ERROR_OUT_OF_MEMORY ? CUDA_SUCCESS : status;
}

void aq_forget_copier(const struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    struct aq_copier *copier = &aq_copiers[gpu->device];
    if (copier->context && has_ended(copier->context, ended)) copier->context = NULL;
    if (!aq_first_block(gpu)) copier->loss = CUDA_SUCCESS;
}
