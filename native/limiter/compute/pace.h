/* What kind of work a process has, judged by how it launches. Pure. turns.h says what follows from each kind. */
#pragma once

#include "os.h"

/* The caller adds to the amounts. */
struct aq_pace {
    int64_t work, launching;  /* GPU time launched, and the host's time between those launches */
    int64_t launching_unpaid; /* the latter again, since its switches of context were last paid for */
    bool light;
    /* A step is what is launched between two of the program's waits. */
    struct {
        int64_t work, began_at;
        atomic_bool awaited; /* set without the gate's lock */
    } step;
    int brief_steps; /* in a row */
    /* Of its costs, see turns.h. It ends once the caller has taken enough undisturbed work off `untimed`. */
    struct {
        int64_t untimed, until, pause;
    } check;
};

void aq_judge_pace(struct aq_pace *pace);
/* Before a launch, given the time of the one before. True if a step has ended between the two. */
bool aq_end_step(struct aq_pace *pace, int64_t launched_at);
bool aq_is_brief(const struct aq_pace *pace);
/* Does nothing if the last check is recent, and each check makes the next wait longer. */
void aq_begin_check(struct aq_pace *pace, int64_t now);
static inline bool aq_is_checking(const struct aq_pace *pace, int64_t now) { return now < pace->check.until && pace->check.untimed > 0; }
