/* Memory that the driver keeps for reuse: pools, and the backing of graphs' allocations. It shrinks
 * at any synchronisation, without a call that we could see, so we charge what the driver says it
 * has reserved and ask again whenever it matters. */
#pragma once

#include "tenant.h"

/* Both grow in steps of this size. */
#define AQ_CACHE_STEP (32 * AQ_MIB)

void aq_recount_caches(struct aq_gpu *gpu);
void aq_trim_caches(struct aq_gpu *gpu);

/* Like aq_reserve, but before refusing it waits for the stream, whose queued frees may make the room. */
bool aq_reserve_in_order(struct aq_gpu *gpu, int64_t bytes, CUstream stream);

void aq_recount_pools(struct aq_gpu *gpu, bool trim);
void aq_recount_graphs(struct aq_gpu *gpu, bool trim);
