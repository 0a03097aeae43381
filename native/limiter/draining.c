#include "draining.h"

#include "compute/gate.h"
#include "process.h"

/* From passing the gate until the launch is in its stream, unless the host holds the thread up. */
#define TIME_TO_LAUNCH (5 * AQ_MS)

static _Atomic uint32_t begun, ended;
static atomic_bool under_way;

bool aq_knows_its_work(void) {
    for (int device = 0; device < aq_device_count; device++)
        if (aq_gate_context(aq_devices[device]->gate, 0)) return true;
    return false;
}

static void in_each_context(void (*action)(void)) {
    for (int device = 0; device < aq_device_count; device++) {
        CUcontext context;
        for (size_t i = 0; (context = aq_gate_context(aq_devices[device]->gate, i)); i++) {
            if (aq_cuda.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS) continue;
            action();
            aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
        }
    }
}

static void ask_driver(void) { aq_cuda.cuStreamQuery(CU_STREAM_LEGACY); }

/* It is refused during a capture, which it ruins, so that the program soon ends it. */
static void synchronise(void) {
    while (aq_cuda.cuCtxSynchronize() == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) aq_sleep(AQ_MS);
}

/* A thread of its own, because the driver's wait has no bound. */
static void *drain(void *unused) {
    aq_relax_capture();
    in_each_context(ask_driver);
    under_way = true;
    in_each_context(synchronise);
    aq_sleep(TIME_TO_LAUNCH);
    in_each_context(synchronise);
    aq_announce_change(&ended);
    return unused;
}

bool aq_drain_is_under_way(void) { return under_way; }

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
