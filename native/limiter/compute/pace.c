#include "pace.h"

#include "tuning.h"

enum { ENOUGH_STEPS = 4 };

void aq_judge_pace(struct aq_pace *pace) {
    int64_t work = pace->work, launching = pace->launching;
    /* Being in the wrong class is costly either way, so a plain case is decided early. */
    bool plain = pace->light ? work > 2 * launching : launching > 4 * work;
    if (aq_max(work, launching) < (plain ? AQ_PACE_WINDOW / 5 : AQ_PACE_WINDOW)) return;
    pace->light = 100 * work < launching * (pace->light ? AQ_HEAVY_ABOVE_PERCENT : AQ_LIGHT_BELOW_PERCENT);
    pace->work = pace->launching = 0;
}

bool aq_end_step(struct aq_pace *pace, int64_t launched_at) {
    if (!atomic_load_explicit(&pace->step.awaited, memory_order_relaxed)) return false;
    int64_t launching = launched_at - pace->step.began_at;
    bool brief = pace->step.work <= AQ_BRIEF_STEP && launching <= pace->step.work + AQ_LONGEST_LAUNCH_GAP;
    /* One odd step, as when the host was held up, changes nothing. */
    pace->brief_steps = (int)aq_clamp(pace->brief_steps + (brief ? 1 : -ENOUGH_STEPS), 0, 4 * ENOUGH_STEPS);
    pace->step.work = 0;
    pace->step.awaited = false;
    return true;
}

bool aq_is_brief(const struct aq_pace *pace) { return pace->brief_steps >= ENOUGH_STEPS && pace->step.work <= 2 * AQ_BRIEF_STEP; }

void aq_begin_check(struct aq_pace *pace, int64_t now) {
    if (now < pace->check.until + pace->check.pause) return;
    pace->check.untimed = AQ_BRIEF_STEP;
    pace->check.until = now + AQ_LONGEST_CHECK;
    pace->check.pause = aq_clamp(4 * pace->check.pause, AQ_FIRST_PAUSE_AFTER_CHECK, AQ_LONGEST_PAUSE_AFTER_CHECK);
}
