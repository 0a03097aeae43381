/* The gate that all GPU work passes: it holds the tenant to its cap and makes it take turns.
 * It is off, and costs one load per launch, for an uncapped tenant alone on its card. */
#pragma once

#include "costs.h"
#include "driver.h"

struct aq_gpu;
struct aq_gate;
struct aq_lane;

extern _Atomic int aq_gates_on;

static inline bool aq_any_gate_on(void) { return atomic_load_explicit(&aq_gates_on, memory_order_relaxed); }

/* Blocks until the work may go. A result other than NULL goes to aq_gate_leave after the launch. */
struct aq_lane *aq_gate_enter(CUstream stream, struct aq_work work);
void aq_gate_leave(struct aq_lane *lane, bool launched);
/* The stream or the host is about to wait, which must not be timed as work. */
void aq_gate_break(CUstream stream);
/* The same for the streams that this thread has used last. */
void aq_gate_break_recent(void);
/* Sleeps while this thread's work waits for a turn, where the driver would spin. Given a stream, only that
 * one counts. Given an event, it returns once that is done. */
void aq_gate_rest(CUstream stream, CUevent event);

struct aq_gate *aq_gate_create(struct aq_gpu *gpu);
/* Looks for neighbours, switches the gate on or off, and charges what has finished. */
void aq_gate_review(struct aq_gate *gate);
void aq_gate_stop(struct aq_gate *gate);

/* Between these two the gate leaves the driver alone, so that contexts can end. It then forgets those
 * that `has_ended`, which may be NULL, picks. */
void aq_gate_freeze(struct aq_gate *gate);
void aq_gate_thaw(struct aq_gate *gate, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);
