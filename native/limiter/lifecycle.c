#include "lifecycle.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "activity.h"
#include "compute/gate.h"
#include "graphs/hooks.h"
#include "leaving.h"
#include "memory/absences.h"
#include "memory/caches.h"
#include "memory/hooks.h"
#include "memory/images.h"
#include "memory/measure.h"
#include "mps.h"
#include "process.h"
#include "reach/libc.h"
#include "swap/swap.h"
#include "views.h"

/* A new neighbour needs longer than this to create its context, so it is seen before it launches. */
#define HOUSEKEEPING_INTERVAL (50 * AQ_MS)
#define SETTLE_INTERVAL (250 * AQ_MS)
#define SETTLINGS_PER_LOOK 4

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER, housekeeping = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool started, exiting;

/* A checkpoint from outside the tenant shows only in NVML, and only to another process. */
static void look_for_absences(struct aq_gpu *gpu) {
    const struct aq_record *record = gpu->file.record;
    if (!aq_locked_itself && (aq_slots_used(record) > 1 || aq_any_away(record))) aq_follow_absences(gpu);
}

static void *keep_house(void *unused) {
    (void)unused;
    /* cuInit may have been called by a constructor, under the loader's lock. Starting NVML needs that lock,
     * and would meanwhile hold others that the constructor needs. So this waits for it, holding none. */
    dladdr((void *)keep_house, &(Dl_info){0});
    aq_relax_capture();
    pthread_mutex_lock(&housekeeping);
    if (!exiting) aq_start_measuring(); /* while the program is busy creating its context */
    for (int64_t settled_at = 0, settlings = 0; !exiting;) {
        bool settle = aq_now() - settled_at >= SETTLE_INTERVAL;
        if (settle) settled_at = aq_now();
        bool look = settle && ++settlings % SETTLINGS_PER_LOOK == 0;
        for (int device = 0; device < aq_device_count; device++) {
            struct aq_gpu *gpu = aq_devices[device];
            aq_refresh_share(gpu);
            if (!gpu->file.slot) continue;
            aq_gate_review(gpu->gate);
            if (settle) aq_review_ledger(gpu);
            if (look) look_for_absences(gpu);
        }
        aq_publish_activity();
        pthread_mutex_unlock(&housekeeping);
        aq_sleep(HOUSEKEEPING_INTERVAL);
        pthread_mutex_lock(&housekeeping);
    }
    pthread_mutex_unlock(&housekeeping);
    return NULL;
}

/* Runs before the driver's own exit handlers, which none of our threads may outlive inside the driver. */
static void stop_threads(void) {
    if (!aq_limiting()) return;
    aq_end_if_signalled();
    exiting = true;
    aq_stop_swapping();
    if (aq_lock_within(&housekeeping, AQ_SECOND)) pthread_mutex_unlock(&housekeeping);
    for (int device = 0; device < aq_device_count; device++)
        if (!aq_is_locked(aq_devices[device])) aq_gate_stop(aq_devices[device]->gate);
    aq_finish_work();
}

static void pass_through_in_child(void) {
    aq_device_count = 0;
    aq_gates_on = 0;
    aq_forget_swapping();
}

static void format_uuid(const CUuuid *uuid, char *text) {
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", (uint8_t)uuid->bytes[i]);
}

static void trim_graph_copies(struct aq_gpu *gpu, bool trim) {
    if (trim) aq_drop_copies(gpu);
}

static bool adopt_devices(void) {
    int count = 0;
    if (aq_cuda.cuDeviceGetCount(&count) != CUDA_SUCCESS || count > AQ_MAX_GPUS) return false;
    for (CUdevice device = 0; device < count; device++) {
        CUuuid uuid;
        char text[AQ_UUID_SIZE];
        if (aq_cuda.cuDeviceGetUuid(&uuid, device) != CUDA_SUCCESS) return false;
        format_uuid(&uuid, text);
        struct aq_gpu *gpu = aq_devices[device] = aq_open_gpu(text, device);
        if (!gpu || !(gpu->gate = gpu->gate ?: aq_gate_create(gpu))) return false;
        gpu->device = device;
        if (gpu->group && !aq_mps_serves(device)) aq_do_without_mps(gpu);
        if (gpu->group) aq_guard_leaving();
    }
    aq_add_cache(trim_graph_copies);
    aq_add_cache(aq_recount_pools);
    aq_add_cache(aq_recount_graphs);
    aq_device_count = count;
    if (!aq_start_swapping()) {
        aq_device_count = 0;
        return false;
    }
    pthread_atfork(NULL, NULL, pass_through_in_child);
    atexit(stop_threads);
    if (!aq_start_thread("aliquot-house", keep_house, NULL))
        aq_notice("cannot start a thread: limits hold, but neighbours and grant changes go unnoticed");
    return true;
}

CUresult aq_init(AQ_REAL(cuInit) real, unsigned flags) {
    static __thread bool inside; /* profilers that the driver loads call cuInit from within cuInit */
    enum aq_standing standing = aq_standing();
    if (started || inside || standing == AQ_UNLIMITED) return real(flags);
    if (standing == AQ_BROKEN) return CUDA_ERROR_NOT_PERMITTED;

    /* In another namespace, a library that cannot be loaded crashes old versions of glibc. */
    if (aq_in_base_namespace())
        aq_find_unpackers();
    else
        aq_announce_threads();
    pthread_mutex_lock(&starting);
    inside = true;
    CUresult status = started ? real(flags) : aq_init_with_granted_gpus(real, flags);
    if (status == CUDA_SUCCESS && !started && !(started = adopt_devices())) status = CUDA_ERROR_NOT_PERMITTED;
    inside = false;
    pthread_mutex_unlock(&starting);
    return status;
}
