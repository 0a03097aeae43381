#include "launches.h"

#include "admission.h"
#include "delays.h"
#include "doorman.h"
#include "lanes.h"
#include "process.h"
#include "timing.h"

/* What a launch that has never been timed is taken to cost, until it has been. */
#define UNKNOWN_COST (100 * AQ_US)
#define EVENT_POLL (1 * AQ_MS)
/* A call that only waits or asks must not queue up behind another thread's launch, which may be blocked. */
#define BREAK_PATIENCE (200 * AQ_US)
#define SLOWEST_BUS 10 /* bytes in a nanosecond */

/* The lanes that this thread used last. Its address also tells threads apart. */
static __thread struct recent_lane {
    CUstream stream;
    CUcontext context;
    struct aq_lane *lane;
} recent[4] __attribute__((tls_model("initial-exec")));

static struct recent_lane *recent_for(CUstream stream) { return &recent[aq_spread((uintptr_t)stream, AQ_COUNT(recent))]; }

static const void *thread_of(CUstream stream) { return stream == CU_STREAM_PER_THREAD ? recent : NULL; }

static bool serves(const struct aq_lane *lane, const struct recent_lane *known) {
    return lane->timer && lane->timer->context == known->context && lane->stream == known->stream &&
           lane->thread == thread_of(known->stream);
}

static void add_launch(struct aq_lane *lane, int64_t cost, int64_t now) {
    lane->gate->pace.work += cost;
    lane->gate->pace.step.work += cost;
    lane->gate->gaps.work += cost;
    lane->open->predicted += cost;
    lane->open->launches++;
    lane->drains_at = aq_max(lane->drains_at, now) + cost;
    lane->launched_at = lane->gate->launched_at = now;
}

static bool fits_open_segment(const struct aq_lane *lane, const struct aq_cost *cost, int64_t now) {
    return lane->admitted && cost && cost->until_sample && now - lane->launched_at < AQ_QUIET_SPELL &&
           lane->open->predicted + cost->mean < lane->gate->segment_work && lane->open->launches < AQ_SEGMENT_LAUNCHES &&
           lane->open->doors < AQ_SEGMENT_DOORS;
}

/* Doors are spaced by the most that work may take, since one kernel often serves many sizes. */
static int64_t at_most(const struct aq_cost *cost) { return cost ? cost->mean + cost->spread : AQ_DOOR_SPACING + 1; }

static bool needs_door(const struct aq_lane *lane, int64_t longest) {
    return lane->gate->has_higher && lane->work_since_door + longest > AQ_DOOR_SPACING;
}

static void note_idle_gpu(struct aq_gate *gate, int64_t now) {
    if (now - gate->launched_at > AQ_LINGER && aq_holds_gaps(gate)) aq_note_gap(&gate->gaps, now - aq_idle_since(gate));
}

/* A rest between bursts counts only in part, since a burst can still fill a turn. */
static void note_gap(struct aq_gate *gate, int64_t now) {
    int64_t gap = now - gate->launched_at;
    if (gap > AQ_LONGEST_LAUNCH_GAP)
        for (const struct aq_lane *lane = gate->lanes; lane; lane = lane->next)
            gap = aq_clamp(now - lane->drains_at, 0, aq_min(gap, AQ_QUIET_SPELL));
    gap = aq_max(gap, 0);
    gate->pace.launching += gap;
    gate->pace.launching_unpaid += gap;
}

/* Only neighbours need the exact time of each launch. */
static int64_t launch_time(const struct aq_gate *gate) {
    return gate->has_neighbours ? aq_now() : aq_max(aq_roughly_now(), gate->launched_at);
}

/* A default stream is the current context's. Asking for that adds 1% to a launch, so it waits until the program
 * is seen to use a second one: at its first wait there, or launch that cannot join. Until then, short work that
 * the first context has also run is charged to the first. */
static _Atomic(CUcontext) first_context;
static atomic_bool several_contexts;

static void note_context(CUcontext context) {
    CUcontext first = first_context;
    if (!first && atomic_compare_exchange_strong(&first_context, &first, context)) return;
    if (first != context && !several_contexts) several_contexts = true;
}

static CUcontext context_of(const struct recent_lane *known) {
    CUcontext context = known->context;
    bool is_default = known->stream == CU_STREAM_LEGACY || known->stream == CU_STREAM_PER_THREAD;
    if (is_default && several_contexts) aq_cuda.cuCtxGetCurrent(&context);
    return context;
}

/* Most launches only add their predicted cost to the open segment, and call the driver for nothing. */
static bool join_open_segment(CUstream stream, struct aq_work work) {
    const struct recent_lane *known = recent_for(stream);
    if (known->stream != stream || context_of(known) != known->context) return false;
    struct aq_lane *lane = known->lane;
    struct aq_gate *gate = lane->gate;
    aq_lock_eagerly(&gate->lock);
    int64_t now = launch_time(gate);
    struct aq_cost *cost = aq_find_cost(&gate->costs, aq_key_of(work));
    bool joins = serves(lane, known) && !lane->enqueuing && fits_open_segment(lane, cost, now) &&
                 !needs_door(lane, at_most(cost));
    if (joins) {
        cost->until_sample--;
        if (gate->gpu->group) lane->open->worth += aq_worth_of(&gate->lot, cost);
        lane->work_since_door += at_most(cost);
        note_idle_gpu(gate, now);
        note_gap(gate, now);
        add_launch(lane, cost->mean, now);
    }
    pthread_mutex_unlock(&gate->lock);
    return joins;
}

/* Returns the stream's lane with the gate's lock held, or NULL where the gate has nothing to do. */
static struct aq_lane *lock_lane(CUstream stream, int64_t patience) {
    struct recent_lane *known = recent_for(stream);
    CUcontext context;
    struct aq_gpu *gpu = aq_stream_executes(stream) ? aq_gpu_of_stream(stream, &context) : NULL;
    *known = (struct recent_lane){0};
    if (!gpu) return NULL;
    note_context(context);
    struct aq_gate *gate = gpu->gate;
    aq_lock_eagerly(&gate->lock);
    struct aq_lane *lane;
    while ((lane = gate->on ? aq_find_lane(gate, context, stream, thread_of(stream)) : NULL) && lane->enqueuing)
        if (!aq_await_lane(lane, patience)) {
            lane = NULL;
            break;
        }
    if (lane)
        *known = (struct recent_lane){stream, context, lane};
    else
        pthread_mutex_unlock(&gate->lock);
    return lane;
}

/* Returns whether it placed one. */
static bool place_door(struct aq_lane *lane, int64_t longest) {
    struct aq_door_handle *door = &lane->timer->door;
    bool needed = needs_door(lane, longest);
    if (needed) {
        if (aq_door_prepare(&lane->gate->door, door, lane->timer->context) && !AQ_ENQUEUE(lane, aq_door_place(door, lane->stream)))
            door->unavailable = true;
        lane->work_since_door = 0;
    }
    lane->work_since_door += longest;
    return needed;
}

/* Returns whether the segment has to be closed after this launch. */
static bool admit(struct aq_lane *lane, struct aq_work work) {
    struct aq_gate *gate = lane->gate;
    int64_t now = aq_now();
    struct aq_cost *known = aq_find_cost(&gate->costs, aq_key_of(work));
    int64_t cost = known ? known->mean : aq_guess_cost(&gate->costs, work), longest = at_most(known);
    /* Behind a copy over the bus, the GPU stays idle until this launch is admitted. */
    bool awaits_copy = !lane->open && now < gate->bus_busy_until;
    if (!awaits_copy) note_idle_gpu(gate, now);
    note_gap(gate, now);
    bool begins_step = aq_end_step(&gate->pace, gate->launched_at);
    if (begins_step) gate->pace.step.began_at = now;
    if (known && aq_is_checking(&gate->pace, now)) aq_doubt_cost(known);
    if (fits_open_segment(lane, known, now)) {
        known->until_sample--;
        if (gate->gpu->group) lane->open->worth += aq_worth_of(&gate->lot, known);
        bool after_door = place_door(lane, longest);
        lane->open->doors += after_door;
        add_launch(lane, cost, now);
        return false;
    }

    /* Launches that slip in behind stuck work go without events, which would fill the driver's queue. */
    bool slips_in = lane->patience_spent && cost < gate->segment_work;
    if (slips_in && lane->open && lane->overdraft > 0) {
        lane->overdraft--;
        add_launch(lane, aq_max(cost, 0), now);
        return false;
    }

    bool unknown = !known;
    /* By the clock that stamped the open segment's launches, or every full segment would seem to end in a rest. */
    bool rested = (lane->open ? launch_time(gate) : now) - lane->launched_at >= AQ_QUIET_SPELL;
    bool alone = unknown || !known->until_sample || rested || cost >= gate->segment_work;
    alone &= !slips_in;
    if (known && alone) aq_plan_sample(&gate->costs, known);
    if (known && !alone && known->until_sample) known->until_sample--;
    aq_close_segment(lane);
    if (!aq_wait_for_admission(lane, unknown && cost < AQ_SEGMENT_WORK ? -1 : cost)) return false;

    /* An earlier launch of the same work may have been timed while we waited. */
    if (unknown && (known = aq_find_cost(&gate->costs, aq_key_of(work)))) cost = known->mean;
    if (cost < 0) cost = UNKNOWN_COST;
    aq_close_segment(lane); /* another thread may have opened one while we waited */
    bool after_door = place_door(lane, longest);
    now = aq_now();
    if (begins_step) gate->pace.step.began_at = now; /* our own waits say nothing of the program */
    if (awaits_copy) note_idle_gpu(gate, now);
    if (!aq_open_segment(lane, work, now)) return false;
    lane->open->doors = after_door;
    lane->open->unknown = unknown;
    lane->admitted = !alone && gate->on && !gate->halted;
    lane->closers += alone;
    add_launch(lane, cost, now);
    return alone;
}

/* A copy over the bus uses none of the GPU's cores. It is no work, but a wait for the work behind it. */
static void let_copy_pass(struct aq_lane *lane, uint64_t size) {
    struct aq_gate *gate = lane->gate;
    aq_close_segment(lane);
    int64_t now = aq_now(), takes = (int64_t)(size / SLOWEST_BUS);
    if (takes < AQ_PARKING_TIME) return;
    lane->behind_bus = true;
    gate->bus_busy_until = aq_min(aq_max(aq_max(gate->bus_busy_until, lane->drains_at), now) + takes, now + AQ_QUEUE_PATIENCE);
}

AQ_RARE static struct aq_lane *enter_anew(CUstream stream, struct aq_work work) {
    struct aq_lane *lane = lock_lane(stream, INT64_MAX);
    if (!lane) return NULL;
    CUstreamCaptureMode mode = aq_relax_capture();
    bool passes = work.over_bus && !lane->gate->halted;
    if (passes) let_copy_pass(lane, work.shape);
    bool closes = !passes && admit(lane, work);
    aq_restore_capture(mode);
    pthread_mutex_unlock(&lane->gate->lock);
    return closes ? lane : NULL;
}

struct aq_lane *aq_gate_enter(CUstream stream, struct aq_work work) {
    return join_open_segment(stream, work) ? NULL : enter_anew(stream, work);
}

static void close_and_unlock(struct aq_lane *lane) {
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_close_segment(lane);
    aq_restore_capture(mode);
    pthread_mutex_unlock(&lane->gate->lock);
}

void aq_gate_leave(struct aq_lane *lane, bool launched) {
    aq_lock_eagerly(&lane->gate->lock);
    lane->closers--;
    lane->launched_at = lane->gate->launched_at = aq_now();
    /* A thread that is enqueuing closes our segment first. */
    if (lane->open && !lane->enqueuing && launched) {
        CUstreamCaptureMode mode = aq_relax_capture();
        aq_close_segment(lane);
        aq_watch_short_work(lane);
        aq_restore_capture(mode);
    } else if (lane->open && !lane->enqueuing) {
        lane->open->predicted = 0;
        aq_abandon_segment(lane);
    }
    pthread_mutex_unlock(&lane->gate->lock);
}

void aq_gate_break(CUstream stream) {
    struct aq_lane *lane = lock_lane(stream, BREAK_PATIENCE);
    if (lane) close_and_unlock(lane);
}

void aq_gate_forget_event(CUevent event) {
    for (int device = 0; device < aq_device_count; device++) {
        struct aq_gate *gate = aq_devices[device]->gate;
        aq_lock_eagerly(&gate->lock);
        aq_forget_event(gate, event);
        pthread_mutex_unlock(&gate->lock);
    }
}

void aq_gate_record(CUstream stream, CUevent event) {
    struct aq_lane *lane = event ? lock_lane(stream, BREAK_PATIENCE) : NULL;
    if (!lane) return aq_gate_forget_event(event);
    aq_note_event(lane, event);
    close_and_unlock(lane);
}

CUresult aq_gate_discount(CUresult status, float *milliseconds, CUevent start, CUevent end) {
    for (int device = 0; status == CUDA_SUCCESS && aq_any_gate_on() && device < aq_device_count; device++) {
        struct aq_gate *gate = aq_devices[device]->gate;
        aq_lock_eagerly(&gate->lock);
        CUstreamCaptureMode mode = aq_relax_capture();
        double delayed = (double)aq_delay_between(gate, start, end) / AQ_MS;
        aq_restore_capture(mode);
        pthread_mutex_unlock(&gate->lock);
        /* A graph may have recorded the events again, unseen. */
        if (delayed > 0 && delayed < *milliseconds) *milliseconds = (float)(*milliseconds - delayed);
    }
    return status;
}

void aq_gate_break_recent(void) {
    CUcontext current = NULL;
    if (aq_any_gate_on()) aq_cuda.cuCtxGetCurrent(&current);
    for (const struct recent_lane *known = recent; current && known < recent + AQ_COUNT(recent); known++) {
        if (known->context != current) continue;
        struct aq_lane *lane = known->lane;
        aq_lock_eagerly(&lane->gate->lock);
        /* Destroying a stream closes its segment, so one that is open shows that the stream still exists. */
        if (serves(lane, known) && lane->open && !lane->enqueuing && aq_stream_executes(lane->stream))
            close_and_unlock(lane);
        else
            pthread_mutex_unlock(&lane->gate->lock);
    }
}

void aq_gate_rest(CUstream stream, CUevent event) {
    CUcontext current = NULL;
    if (!aq_any_gate_on()) return;
    aq_cuda.cuCtxGetCurrent(&current);
    for (const struct recent_lane *known = recent; known < recent + AQ_COUNT(recent); known++) {
        if (!known->lane || (stream ? known->stream != stream : known->context != current)) continue;
        struct aq_door *door = &known->lane->gate->door;
        atomic_store_explicit(&known->lane->gate->pace.step.awaited, true, memory_order_relaxed);
        for (;;) {
            struct aq_watch opening = {&door->openings, door->openings};
            if (!aq_is_ahead(known->lane)) break;
            if (event && aq_cuda.cuEventQuery(event) != CUDA_ERROR_NOT_READY) return;
            aq_wait_for_change(&opening, 1, event ? EVENT_POLL : AQ_LEASE);
        }
    }
}
