/* Waiting for a process's work on all its GPUs, before it ends. */
#pragma once

#include "os.h"

#define AQ_DRAIN_TIME (5 * AQ_SECOND)

/* False if it has launched nothing through a gate, so that any work is from before that came on. */
bool aq_knows_its_work(void);
/* Returns once the work has ended, or with false after AQ_DRAIN_TIME. Other threads can launch more meanwhile,
 * unless their gates are halted. */
bool aq_drain_work(void);
/* Whether a drain has got past the driver's locks, and so waits only for the GPU. Safe in a signal handler. */
bool aq_drain_is_under_way(void);
