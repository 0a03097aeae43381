/* A process that is checkpointed is credited, and charged again when it is restored. */
#pragma once

#include "driver.h"

CUresult aq_lock_process(AQ_REAL(cuCheckpointProcessLock) real, int pid, CUcheckpointLockArgs *options);
CUresult aq_checkpoint_process(AQ_REAL(cuCheckpointProcessCheckpoint) real, int pid, CUcheckpointCheckpointArgs *options);
CUresult aq_restore_process(AQ_REAL(cuCheckpointProcessRestore) real, int pid, CUcheckpointRestoreArgs *options);
CUresult aq_unlock_process(AQ_REAL(cuCheckpointProcessUnlock) real, int pid, CUcheckpointUnlockArgs *options);
