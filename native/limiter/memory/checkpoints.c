/* Checkpoints and restores. A caller inside the tenant may be the very process that is locked, and need not have
 * called cuInit, so nothing here calls CUDA on its own account. */
#include "checkpoints.h"

#include <string.h>
#include <unistd.h>

#include "absences.h"
#include "ledger.h"
#include "process.h"

/* One of the tenant's processes, on each GPU that it uses. */
struct target {
    struct aq_gpu *gpus[AQ_MAX_GPUS];
    struct aq_slot *slots[AQ_MAX_GPUS];
    int count;
};

static struct target find_target(int pid) {
    struct target target = {0};
    bool granted = aq_standing() == AQ_GRANTED;
    for (int index = 0; index < (granted ? (int)aq_grant()->gpu_count : aq_device_count); index++) {
        struct aq_gpu *gpu = granted ? aq_open_gpu(aq_grant()->gpus[index].uuid, index) : aq_devices[index];
        target.gpus[target.count] = gpu;
        if (gpu && (target.slots[target.count] = aq_slot_of(gpu, pid))) target.count++;
    }
    return target;
}

CUresult aq_lock_process(AQ_REAL(cuCheckpointProcessLock) real, int pid, CUcheckpointLockArgs *options) {
    CUresult status = real(pid, options);
    if (status == CUDA_SUCCESS && pid == getpid()) aq_locked_itself = true;
    return status;
}

CUresult aq_unlock_process(AQ_REAL(cuCheckpointProcessUnlock) real, int pid, CUcheckpointUnlockArgs *options) {
    CUresult status = real(pid, options);
    if (status == CUDA_SUCCESS && pid == getpid()) aq_locked_itself = false;
    return status;
}

CUresult aq_checkpoint_process(AQ_REAL(cuCheckpointProcessCheckpoint) real, int pid, CUcheckpointCheckpointArgs *options) {
    struct target target = find_target(pid);
    CUresult status = real(pid, options);
    /* With storage of the caller's own the memory leaves only later, which NVML will show. */
    if (status != CUDA_SUCCESS || (options && options->customStorageInfo_out)) return status;
    for (int i = 0; i < target.count; i++) aq_mark_away(target.slots[i]);
    return status;
}

static bool changes_gpus(const CUcheckpointRestoreArgs *options) {
    for (unsigned i = 0; options && options->gpuPairs && i < options->gpuPairsCount; i++)
        if (memcmp(&options->gpuPairs[i].oldUuid, &options->gpuPairs[i].newUuid, sizeof(CUuuid)) != 0) return true;
    return false;
}

CUresult aq_restore_process(AQ_REAL(cuCheckpointProcessRestore) real, int pid, CUcheckpointRestoreArgs *options) {
    struct target target = find_target(pid);
    if (target.count && changes_gpus(options)) return CUDA_ERROR_NOT_SUPPORTED; /* its share would stay behind */
    int64_t returning[AQ_MAX_GPUS] = {0};
    bool fits = true;
    for (int i = 0; i < target.count && fits; i++) {
        returning[i] = aq_mark_back(target.slots[i], AQ_RETURNING);
        fits = !returning[i] || aq_may_return(target.gpus[i], returning[i]);
    }
    CUresult status = fits ? real(pid, options) : CUDA_ERROR_OUT_OF_MEMORY;
    for (int i = 0; i < target.count; i++) {
        if (returning[i] && status == CUDA_SUCCESS) aq_mark_back(target.slots[i], 0);
        if (returning[i] && status != CUDA_SUCCESS) aq_mark_away(target.slots[i]);
    }
    return status;
}
