/* What this process holds on one GPU. Every allocation goes through aq_reserve and aq_commit.
 *
 * The ledger is fast but knows only what the hooks tell it. NVML's per-process figure is slow but
 * true. Settling stores the difference, so contexts, modules and calls nobody listed count too. */
#pragma once

#include "gpu.h"
#include "promises.h"

/* The driver takes memory from the card in blocks of this size. */
#define AQ_BLOCK (2 * AQ_MIB)

/* Up to this size what the driver takes later is left to NVML's figure. */
#define AQ_LEAST_PROMISE (AQ_BLOCK / 2)

/* Sets `bytes` aside before the driver is asked, so that the card never holds more than the limit.
 * False is a refusal, given only after everything that can be freed or corrected has been. */
bool aq_reserve(struct aq_gpu *gpu, int64_t bytes);
/* The same with no refusal reported and no wait for a neighbour's room, for a caller that has another way. */
bool aq_try_reserve(struct aq_gpu *gpu, int64_t bytes);
/* Like aq_reserve, but before refusing it waits for the stream, whose queued frees may make the room. */
bool aq_reserve_in_order(struct aq_gpu *gpu, int64_t bytes, CUstream stream);
/* Ends a reservation, which may be 0, and charges `bytes`, which is negative for a credit. */
void aq_commit(struct aq_gpu *gpu, int64_t reserved, int64_t bytes, bool managed);
/* For `bytes` that were charged with no reservation. False is a refusal: the caller gives them back. */
bool aq_may_keep(struct aq_gpu *gpu, int64_t bytes);
/* The same for a sibling that is charged again after a checkpoint. It leaves CUDA alone. */
bool aq_may_return(struct aq_gpu *gpu, int64_t bytes);

/* For memory that can be swapped out. Only such memory may take the tenant above its booking. */
bool aq_reserve_movable(struct aq_gpu *gpu, int64_t bytes, bool report);
/* Changes how much of what is charged can move, and how much is on the host and so not charged. */
void aq_count_movable(struct aq_gpu *gpu, int64_t movable, int64_t on_host);
/* False is a refusal: the booking has no room for it. */
bool aq_make_immovable(struct aq_gpu *gpu, int64_t bytes);
/* A process becomes known to its siblings and neighbours when it first takes memory. False if there are too many. */
bool aq_join(struct aq_gpu *gpu);

/* Charges what the driver will take later, see promises.h. False is a refusal. */
bool aq_promise(struct aq_gpu *gpu, struct aq_promise promise);
/* Credits the promises that NVML has not shown to be kept. NULL matches any context, or any owner.
 * Returns their bytes. */
int64_t aq_withdraw(struct aq_gpu *gpu, const void *context, const void *owner);

/* Replaces the ledger's guess by NVML's figure. Returns by how much that was higher. */
int64_t aq_settle(struct aq_gpu *gpu);
/* Brings the tenant's total up to date, as far as anything may have changed. */
void aq_review_ledger(struct aq_gpu *gpu);
/* The last context on the GPU is gone, and with it whatever only NVML knew of. */
void aq_forget_unexplained(struct aq_gpu *gpu);

/* One flag for all GPUs, because finding a launch's GPU would cost more than the launch may. */
AQ_HOT atomic_bool aq_growth_possible;

static inline void aq_note_possible_growth(void) {
    if (!atomic_load_explicit(&aq_growth_possible, memory_order_relaxed)) aq_growth_possible = true;
}
