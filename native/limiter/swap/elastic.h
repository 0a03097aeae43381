/* Whether this process swaps, and how its threads call on the mover. */
#pragma once

#include "gpu.h"

/* Set by cuInit. A process keeps it, or goes without it, whatever becomes of its grant. */
AQ_HOT atomic_bool aq_elastic;

/* The mover sleeps on the first word, which is in the tenant's record, and changes the second after each look. */
extern _Atomic uint32_t *aq_mover_bell, aq_mover_looks;

static inline void aq_wake_mover(void) { aq_announce_change(aq_mover_bell); }
/* Sleeps until it has had another look. */
void aq_await_mover(void);
