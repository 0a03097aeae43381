/* Plain, pitched and managed buffers. */
#include "holdings.h"
#include "hooks.h"
#include "process.h"
#include "queuing.h"

#define PITCH_ALIGNMENT 512

static int64_t own_blocks(uint64_t size) { return size > AQ_SMALL_BUFFER ? aq_round_up(size, AQ_BLOCK) : 0; }

struct attempt {
    struct aq_gpu *gpu;
    int64_t reserved;
    bool managed;
};

/* A small buffer reserves nothing, as only its address will show whether it took a new block. */
static bool begin(struct attempt *attempt, uint64_t size, bool managed) {
    *attempt = (struct attempt){aq_current_gpu(), own_blocks(size), managed};
    return !attempt->gpu || !attempt->reserved || aq_reserve(attempt->gpu, attempt->reserved);
}

static CUresult finish(const struct attempt *attempt, CUresult status, CUdeviceptr *address, uint64_t size) {
    struct aq_gpu *gpu = attempt->gpu;
    if (!gpu) return status;
    int64_t charge = status == CUDA_SUCCESS ? aq_hold(gpu, *address, own_blocks(size), attempt->managed) : 0;
    aq_commit(gpu, attempt->reserved, charge, attempt->managed);
    if (charge <= attempt->reserved || aq_may_keep(gpu, charge)) return status;
    aq_free_buffer(aq_cuda.cuMemFree_v2, *address);
    *address = 0;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult aq_allocate_plain(AQ_REAL(cuMemAlloc_v2) real, CUdeviceptr *out, size_t size) {
    struct attempt attempt;
    if (!begin(&attempt, size, false)) return CUDA_ERROR_OUT_OF_MEMORY;
    return finish(&attempt, real(out, size), out, size);
}

CUresult aq_allocate_managed(AQ_REAL(cuMemAllocManaged) real, CUdeviceptr *out, size_t size, unsigned flags) {
    struct attempt attempt;
    if (!begin(&attempt, size, true)) return CUDA_ERROR_OUT_OF_MEMORY;
    return finish(&attempt, real(out, size, flags), out, size);
}

CUresult aq_allocate_pitched(AQ_REAL(cuMemAllocPitch_v2) real, CUdeviceptr *out, size_t *pitch, size_t width,
                             size_t height, unsigned element) {
    struct attempt attempt;
    uint64_t expected;
    if (__builtin_mul_overflow(aq_round_up(width, PITCH_ALIGNMENT), height, &expected)) expected = UINT64_MAX;
    if (!begin(&attempt, expected, false)) return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult status = real(out, pitch, width, height, element);
    return finish(&attempt, status, out, status == CUDA_SUCCESS ? *pitch * height : 0);
}

CUresult aq_free_buffer(AQ_REAL(cuMemFree_v2) real, CUdeviceptr address) {
    if (!aq_limiting()) return real(address);
    struct aq_release release = aq_begin_release(address);
    return aq_end_release(&release, real(address));
}

CUresult aq_free_in_order(AQ_REAL(cuMemFreeAsync) real, CUdeviceptr address, CUstream stream) {
    if (!aq_limiting()) return real(address, stream);
    struct aq_release release = aq_begin_release(address);
    CUresult status = aq_end_release(&release, AQ_QUEUING(real(address, stream)));
    if (release.credit) aq_note_possible_growth(); /* a plain buffer stays until the stream gets there */
    return status;
}
