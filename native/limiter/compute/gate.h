/* The gate that all GPU work passes: it holds the tenant to its cap and makes it take turns.
 * It is off, and costs one load per launch, for an uncapped tenant alone on its card and in no group. */
#pragma once

#include "driver.h"

struct aq_gpu;
struct aq_gate;

AQ_HOT _Atomic int aq_gates_on;

static inline bool aq_any_gate_on(void) { return atomic_load_explicit(&aq_gates_on, memory_order_relaxed); }

struct aq_gate *aq_gate_create(struct aq_gpu *gpu);
/* Looks for neighbours, switches the gate on or off, and charges what has finished. */
void aq_gate_review(struct aq_gate *gate);
void aq_gate_stop(struct aq_gate *gate);
/* From now on launches wait for ever, and work that is queued waits for nobody. */
void aq_gate_halt(struct aq_gate *gate);
/* The contexts that may still have work, and then NULL. It takes no lock, which an interrupted thread may hold. */
CUcontext aq_gate_context(struct aq_gate *gate, size_t index);

/* Between these two the gate leaves the driver alone, so that contexts can end. It then forgets those
 * that `has_ended`, which may be NULL, picks. */
void aq_gate_freeze(struct aq_gate *gate);
void aq_gate_thaw(struct aq_gate *gate, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);
