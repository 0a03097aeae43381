#include "draining.h"

#include "compute/gate.h"
#include "process.h"

/* From passing the gate until the launch is in its stream, unless the host holds the thread up. */
#define TIME_TO_LAUNCH (5 * AQ_MS)

enum { MOST_CONTEXTS = 64 };

static _Atomic uint32_t begun, ended;

bool aq_knows_its_work(void) {
    for (int device = 0; device < aq_device_count; device++)
        if (aq_gate_contexts(aq_devices[device]->gate, &(CUcontext){NULL}, 1)) return true;
    return false;
}

static void synchronise(void) {
    for (int device = 0; device < aq_device_count; device++) {
        CUcontext contexts[MOST_CONTEXTS];
        size_t count = aq_gate_contexts(aq_devices[device]->gate, contexts, AQ_COUNT(contexts));
        for (size_t i = 0; i < count; i++) {
            if (aq_cuda.cuCtxPushCurrent_v2(contexts[i]) != CUDA_SUCCESS) continue;
            aq_cuda.cuCtxSynchronize();
            aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
        }
    }
}

/* A thread of its own, because the driver's wait has no bound. */
static void *drain(void *unused) {
    aq_relax_capture();
    synchronise();
    aq_sleep(TIME_TO_LAUNCH);
    synchronise();
    aq_announce_change(&ended);
    return unused;
}

bool aq_drain_work(void) {
    begun++;
    if (!aq_start_thread("aliquot-drain", drain, NULL)) {
        begun--;
        return false;
    }
    int64_t until = aq_now() + AQ_DRAIN_TIME;
    for (uint32_t seen; (seen = ended) != begun;) {
        if (aq_now() >= until) return false;
        aq_wait_for_change(&(struct aq_watch){&ended, seen}, 1, until - aq_now());
    }
    return true;
}
