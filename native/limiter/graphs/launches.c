/* Launches the program's graph or the copy, and keeps the launches in order across a change between them. */
#include "compute/gate.h"
#include "process.h"
#include "queuing.h"
#include "shadow.h"

static bool is_in(CUcontext context, CUstream stream) {
    CUcontext own;
    return aq_cuda.cuStreamGetCtx(stream, &own) == CUDA_SUCCESS && own == context;
}

static void plan(struct aq_shadow *shadow, CUgraphExec exec, CUstream stream) {
    aq_look_at_gate(shadow, exec);
    if (aq_graphs_may_change_unseen) aq_forsake(shadow);
    if (!shadow->below_higher) {
        if (shadow->copy.exec && !aq_another_is_stuck()) aq_drop_copy(shadow);
        shadow->next_build_at = shadow->build_pause = 0;
    } else if (is_in(shadow->context, stream) && aq_cuda.cuCtxPushCurrent_v2(shadow->context) == CUDA_SUCCESS) {
        bool makes_mark = !shadow->mark && !aq_another_is_stuck();
        if (makes_mark && aq_cuda.cuEventCreate(&shadow->mark, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) shadow->mark = NULL;
        if (shadow->mark) aq_fit_copy(shadow);
        aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    }
}

bool aq_plan_graph(CUgraphExec exec, CUstream stream, bool *has_doors) {
    /* A captured launch runs nothing now, and what it records must be the program's own graph. */
    if (!aq_shadow_count || !aq_stream_executes(stream)) return false;
    struct aq_shadow *shadow = aq_lock_shadow(exec);
    if (!shadow) return false;
    if (aq_any_gate_on() || shadow->below_higher || shadow->copy.exec) {
        CUstreamCaptureMode mode = aq_relax_capture();
        plan(shadow, exec, stream);
        aq_restore_capture(mode);
    }
    *has_doors = shadow->copy.exec && !shadow->copy.stale;
    pthread_mutex_unlock(&shadow->lock);
    return true;
}

struct target {
    CUstream stream;
    unsigned long long id;
    bool has_id;
};

/* A handle can come back as another stream, and an ID cannot. */
static struct target target_of(CUstream stream) {
    struct target target = {.stream = stream};
    target.has_id = aq_cuda.cuStreamGetId && aq_cuda.cuStreamGetId(stream, &target.id) == CUDA_SUCCESS;
    return target;
}

/* Puts the stream behind the last launch. False if that went to another stream and was not marked. */
static bool follow_last_launch(const struct aq_shadow *shadow, struct target target) {
    if (shadow->last_launch.what == AQ_NEVER) return true;
    if (target.has_id && shadow->last_launch.has_stream_id && target.id == shadow->last_launch.stream_id) return true;
    return shadow->last_launch.marked && aq_cuda.cuStreamWaitEvent(target.stream, shadow->mark, 0) == CUDA_SUCCESS;
}

static void note_launch(struct aq_shadow *shadow, struct target target, bool as_copy) {
    shadow->last_launch.what = as_copy ? AQ_COPY : AQ_ORIGINAL;
    shadow->last_launch.stream_id = target.id;
    shadow->last_launch.has_stream_id = target.has_id;
    shadow->last_launch.marked = shadow->copy.exec && aq_cuda.cuEventRecord(shadow->mark, target.stream) == CUDA_SUCCESS;
    if (!shadow->below_higher) return;
    struct aq_record *record = shadow->gpu->file.record;
    int64_t with_doors = aq_cost_with_doors(shadow, as_copy);
    record->graph_time_with_doors += with_doors;
    record->graph_time_without_doors += shadow->cost - with_doors;
}

static bool launch_copy(struct aq_shadow *shadow, struct target target) {
    if (!shadow->copy.exec || shadow->copy.stale || !is_in(shadow->context, target.stream)) return false;
    if (shadow->last_launch.what != AQ_COPY && !follow_last_launch(shadow, target)) return false;
    if (aq_cuda.cuGraphLaunch(shadow->copy.exec, target.stream) == CUDA_SUCCESS) return true;
    aq_drop_copy(shadow);
    aq_put_off_copy(shadow);
    return false;
}

/* A copy's launch is always marked, so the program's own graph can always follow it. */
static void follow_copies(const struct aq_shadow *shadow, struct target target) {
    if (shadow->last_launch.what != AQ_ORIGINAL) follow_last_launch(shadow, target);
}

CUresult aq_launch_graph(CUgraphExec exec, CUstream stream) {
    struct aq_shadow *shadow = aq_lock_shadow(exec);
    if (!shadow) return aq_cuda.cuGraphLaunch(exec, stream);
    CUstreamCaptureMode mode = aq_relax_capture();
    struct target target = target_of(stream);
    bool as_copy = launch_copy(shadow, target);
    if (!as_copy) follow_copies(shadow, target);
    CUresult status = as_copy ? CUDA_SUCCESS : aq_cuda.cuGraphLaunch(exec, stream);
    if (status == CUDA_SUCCESS) note_launch(shadow, target, as_copy);
    aq_restore_capture(mode);
    pthread_mutex_unlock(&shadow->lock);
    return status;
}

void aq_follow_copies(CUgraphExec exec, CUstream stream) {
    struct aq_shadow *shadow = aq_shadow_count && aq_stream_executes(stream) ? aq_lock_shadow(exec) : NULL;
    if (!shadow) return;
    CUstreamCaptureMode mode = aq_relax_capture();
    follow_copies(shadow, target_of(stream));
    aq_restore_capture(mode);
    pthread_mutex_unlock(&shadow->lock);
}
