#include "caches.h"

#include "hooks.h"
#include "process.h"

static void recount(struct aq_gpu *gpu, bool trim) {
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_recount_pools(gpu, trim);
    aq_recount_graphs(gpu, trim);
    aq_restore_capture(mode);
}

void aq_recount_caches(struct aq_gpu *gpu) { recount(gpu, false); }

void aq_trim_caches(struct aq_gpu *gpu) { recount(gpu, true); }

CUresult aq_caches_changed(CUresult status) {
    for (int device = 0; device < aq_device_count; device++) aq_recount_caches(aq_devices[device]);
    return status;
}
