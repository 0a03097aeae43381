/* Processes whose memory a checkpoint has taken off the card. Such a process may be blocked in the driver
 * and in NVML from start to end, so any process of its tenant moves its bytes between its slot's `held` and `away`. */
#pragma once

#include "tenant.h"

/* In place of the bytes while a restore is under way, which NVML does not show at first. */
#define AQ_RETURNING ((int64_t)-1)

/* Set while this process has locked its own CUDA calls. One of ours would then never return. */
extern atomic_bool aq_locked_itself;

static inline bool aq_is_locked(const struct aq_gpu *gpu) {
    return aq_locked_itself || (gpu->file.slot && gpu->file.slot->away > 0);
}

/* The slot of a living process that has this PID in our namespace, or NULL. */
struct aq_slot *aq_slot_of(struct aq_gpu *gpu, int pid);
void aq_mark_away(struct aq_slot *slot);
/* Charges it again, and leaves `away` at `state`. Returns the bytes, or 0 if it was not away. */
int64_t aq_mark_back(struct aq_slot *slot, int64_t state);

bool aq_any_away(const struct aq_record *record);
/* Finds checkpoints and restores that were made from outside the tenant, by whom NVML lists. It leaves CUDA alone. */
void aq_follow_absences(struct aq_gpu *gpu);
/* What a neighbour's record says is on the card, for living processes that NVML no longer lists. A process that is
 * alone in its tenant has nobody to credit it. */
int64_t aq_held_by_absent(struct aq_gpu *gpu, int record_fd);
