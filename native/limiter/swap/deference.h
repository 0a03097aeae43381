/* A swap's copies share the bus with everyone's. Beside a higher priority they go in short slices, one at a time,
 * and in its pauses where it has any, so that its own small copies do not stand behind them. */
#pragma once

#include "elastic.h"

/* For the mover, before each copy that it adds to `stream`. Gives how many of `bytes` that copy may have. */
int64_t aq_make_way(struct aq_gpu *gpu, CUstream stream, int64_t bytes);
