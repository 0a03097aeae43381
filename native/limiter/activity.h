/* When a tenant last had work for a GPU, which is known also while its gate is off. */
#pragma once

#include "os.h"

AQ_HOT atomic_bool aq_has_worked;

static inline void aq_note_work(void) {
    if (!atomic_load_explicit(&aq_has_worked, memory_order_relaxed)) aq_has_worked = true;
}

/* Puts the time into the records of this process's GPUs, if it has launched since the last call or waits to. */
void aq_publish_activity(void);
