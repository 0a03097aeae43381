#include "swap.h"

#include <inttypes.h>

#include "blocks.h"
#include "buffers.h"
#include "cgroup.h"
#include "contexts.h"
#include "fences.h"
#include "host.h"
#include "memory/caches.h"
#include "mover.h"
#include "moves.h"
#include "pools.h"
#include "process.h"

static bool driver_can_swap(void) {
    for (int device = 0; device < aq_device_count; device++) {
        int supported = 0;
        aq_cuda.cuDeviceGetAttribute(&supported, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device);
        if (!supported) return false;
    }
    return true;
}

bool aq_start_swapping(void) {
    int64_t swappable = 0;
    for (size_t index = 0; index < aq_grant()->gpu_count; index++)
        swappable += aq_min(aq_grant()->gpus[index].share.swappable, AQ_NO_LIMIT);
    if (!swappable) return true;
    int64_t allowed = aq_host_memory_limit("");
    if (allowed <= swappable) {
        aq_notice("refusing the GPU, because this tenant may swap %" PRId64 " MiB to the host and its cgroup allows %" PRId64
                  " MiB in all: raise the cgroup's limit, or lower the GPU memory limit", swappable / AQ_MIB, allowed / AQ_MIB);
        return false;
    }
    if (!driver_can_swap()) {
        aq_notice("refusing the GPU, because it has no virtual memory management, which a memory limit above the booking needs");
        return false;
    }
    aq_add_cache(aq_release_resting);
    return aq_elastic = aq_start_mover();
}

void aq_stop_swapping(void) {
    if (!aq_elastic) return;
    aq_stop_mover();
    aq_retire_contexts();
}

void aq_forget_swapping(void) {
    aq_elastic = false;
    aq_buffer_count = 0;
}

void aq_swap_context_began(struct aq_gpu *gpu, CUcontext context) {
    if (!aq_elastic) return;
    aq_list_context(gpu, context);
    aq_stock_fences(gpu, context);
}

void aq_swap_green_context_ends(CUcontext context) {
    if (!aq_elastic) return;
    CUstreamCaptureMode mode = aq_relax_capture();
    pthread_mutex_lock(&aq_blocks_lock);
    aq_outlast_fences(context);
    pthread_mutex_unlock(&aq_blocks_lock);
    aq_restore_capture(mode);
}

void aq_swap_freeze(void) {
    if (!aq_elastic) return;
    pthread_mutex_lock(&aq_blocks_lock);
    for (int device = 0; device < aq_device_count; device++) aq_finish_arrivals(aq_devices[device]);
    aq_freeze_contexts();
}

void aq_swap_thaw(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    if (!aq_elastic) return;
    aq_thaw_contexts(gpu, has_ended, ended);
    if (has_ended) {
        aq_forget_pins(gpu, has_ended, ended);
        aq_end_resting(gpu, has_ended, ended);
        aq_end_buffers(gpu, has_ended, ended);
        aq_forget_copier(gpu, has_ended, ended);
        aq_wake_mover();
    }
    pthread_mutex_unlock(&aq_blocks_lock);
}
