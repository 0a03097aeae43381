#include "latch.h"

#include "contexts.h"

/* How long a capture waits for earlier work. After that it goes ahead, and keeps the tenant on the card. */
#define CAPTURE_PATIENCE (200 * AQ_MS)
/* A drain that takes this long has found work. */
#define EMPTY_DRAIN (5 * AQ_MS)
#define POLL (100 * AQ_US)

static __thread int depth __attribute__((tls_model("initial-exec")));
static _Atomic int inside, waiting, held, passes, captures, synchronising;
static atomic_bool shut, undrained, draining;
static _Atomic CUresult failure;
static _Atomic uint32_t openings, drain_requests, drains;
static _Atomic int64_t last_call, first_held_at, drain_began;

void aq_note_activity(void) { atomic_store_explicit(&last_call, aq_now(), memory_order_relaxed); }

static bool take_pass(void) { return passes && atomic_exchange(&passes, 0); }

/* A thread counts itself in before it tries the latch, and the mover shuts it before it counts. */
static CUresult pass(bool even_if_failed) {
    for (bool counted = false;;) {
        struct aq_watch opening = {&openings, openings};
        inside++;
        CUresult status = failure;
        bool through = status ? even_if_failed : !shut || take_pass();
        if (!through) inside--;
        if (through || status) {
            held -= counted;
            return through ? CUDA_SUCCESS : status;
        }
        if (!counted && held++ == 0) first_held_at = aq_now();
        if (!counted) aq_wake_mover();
        counted = true;
        aq_wait_for_change(&opening, 1, AQ_SECOND);
    }
}

CUresult aq_enter(void) {
    if (depth++) return CUDA_SUCCESS;
    inside++;
    if (!shut) return CUDA_SUCCESS;
    inside--;
    CUresult status = pass(false);
    if (status) depth--;
    return status;
}

void aq_leave(CUstream stream) {
    /* A capture that begins meanwhile is seen here, and a drain that begins meanwhile covers the work. */
    if (stream && !undrained && (!captures || aq_stream_executes(stream))) undrained = true;
    if (--depth) return;
    aq_note_activity();
    if (--inside == 0 && shut) aq_wake_mover();
}

void aq_count_wait(int change) {
    aq_note_activity();
    waiting += change;
}

int aq_step_out(void) {
    int before = depth;
    depth = 0;
    if (before) inside--;
    return before;
}

void aq_step_in(int before) {
    if (before) pass(true);
    depth = before;
}

static bool synchronise_current(void) {
    synchronising++;
    bool allowed = !captures;
    /* A context that has failed runs nothing more. */
    if (allowed) aq_cuda.cuCtxSynchronize();
    synchronising--;
    return allowed;
}

bool aq_synchronise(const struct aq_gpu *gpu) { return aq_in_each_context(gpu, synchronise_current); }

/* A thread of its own, because the driver's wait has no bound. */
static void *drain(void *unused) {
    aq_relax_capture();
    for (uint32_t served = 0;;) {
        aq_wait_for_change(&(struct aq_watch){&drain_requests, served}, 1, 60 * AQ_SECOND);
        if (served == drain_requests) continue;
        served = drain_requests;
        draining = true;
        drain_began = aq_now();
        bool refused = atomic_exchange(&undrained, false) && !aq_synchronise(NULL);
        if (aq_now() - atomic_exchange(&drain_began, 0) > EMPTY_DRAIN) aq_note_activity();
        if (refused) undrained = true;
        draining = false;
        drains++;
        if (shut && !refused) aq_wake_mover();
    }
    return unused;
}

bool aq_start_drainer(void) { return aq_start_thread("aliquot-drain", drain, NULL); }

static bool work_has_ended(void) {
    if (!undrained && !draining && !undrained) return true; /* twice, since a refused drain sets it again */
    if (!draining && !captures) aq_announce_change(&drain_requests);
    return false;
}

bool aq_drain(void) { return !inside && !passes && !inside && work_has_ended(); }

bool aq_can_drain(void) { return !captures || !undrained; }

void aq_before_capture(void) {
    if (!aq_elastic) return;
    /* One drain at most, after one that is under way: other threads may go on queuing work for ever. */
    for (uint32_t before = drains; !captures && drains - before < 2 && !work_has_ended(); aq_sleep(POLL)) {
        int64_t began = drain_began;
        if (began && aq_now() - began > CAPTURE_PATIENCE) break;
    }
    captures++;
    /* A wait that has had this long to reach the driver does the capture no harm. */
    int64_t give_up = aq_now() + CAPTURE_PATIENCE / 4;
    while (synchronising && aq_now() < give_up) aq_sleep(POLL);
}

CUresult aq_capture_began(CUresult status) {
    if (aq_elastic && status != CUDA_SUCCESS) captures--;
    return status;
}

bool aq_is_capturing(CUstream stream) {
    CUstreamCaptureStatus status;
    return aq_elastic && aq_cuda.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
           status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUresult aq_capture_ended(bool was_capturing, CUstream stream, CUresult status) {
    if (was_capturing && !aq_is_capturing(stream) && captures > 0) captures--;
    return status;
}

struct aq_activity aq_activity(void) {
    bool is_held = held; /* first, since a thread counts as inside before it ends being held */
    int64_t began = drain_began;
    bool at_work = inside || waiting || (began && aq_now() - began > EMPTY_DRAIN);
    return (struct aq_activity){.at_work = at_work, .held = is_held, .last_call = last_call, .first_held_at = first_held_at};
}

void aq_shut_latch(void) {
    shut = true;
    if (!captures) undrained = true; /* some libraries reach the driver by ways that we do not see */
}

void aq_open_latch(void) {
    shut = false;
    passes = 0;
    aq_announce_change(&openings);
}

void aq_let_one_pass(void) {
    passes = 1;
    aq_announce_change(&openings);
}

void aq_fail_latch(CUresult status) {
    failure = status;
    if (status) shut = true;
    aq_announce_change(&openings);
}
