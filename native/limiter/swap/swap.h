/* Elastic memory. A tenant with a memory limit above its booking gets its buffers as ranges of the driver's virtual
 * memory management, whose contents move to the host when a neighbour needs the room and come back before its next
 * work. Its addresses stay as they are.
 *
 *     order     who takes room and who gives it back       latch     holds the program's calls, and drains its work
 *     mover     the thread that acts on that               blocks    the memory that moves
 *     loans     the room for an allocation                 host      where it goes
 *
 * The other files stand in for the driver's ways to take, describe and share memory. This is what the rest of the
 * limiter sees of it, beside hooks.h and what the ledger asks of loans.h. */
#pragma once

#include "elastic.h"

/* Once the process's GPUs are known. False, after one line that says why, if the tenant may not run here. */
bool aq_start_swapping(void);
void aq_stop_swapping(void);
/* In a forked child, which has none of our threads. */
void aq_forget_swapping(void);

void aq_swap_context_began(struct aq_gpu *gpu, CUcontext context);
/* Just before it does. What was allocated in it belongs to the primary context, and stays. */
void aq_swap_green_context_ends(CUcontext context);
/* Between these two our threads leave the driver alone, so that contexts can end. The buffers of those that
 * `has_ended`, which may be NULL, picks are then freed. */
void aq_swap_freeze(void);
void aq_swap_thaw(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);
