/* Stream-ordered pools. The driver's own memory cannot move, so its pools stay empty and serve only as names.
 * A buffer that is freed rests with a fence, and is used again behind that fence or released after it. */
#pragma once

#include "buffers.h"

/* Takes aq_blocks_lock itself, as one of the caches. The others expect it. */
void aq_release_resting(struct aq_gpu *gpu, bool trim);
CUmemoryPool aq_handle_of_pool(const struct aq_pool *pool);
void aq_end_resting(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);
