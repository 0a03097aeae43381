#include "gaps.h"

#include "tuning.h"

#define MOST_SAVED (8 * AQ_LONGEST_HOLD)

/* A server whose host is slower than its GPU leaves that idle for most of each token. */
static int64_t price_of(const struct aq_gaps *gaps, int64_t idle) { return gaps->against_lower ? idle / 5 : 2 * idle; }

int64_t aq_hold_for(const struct aq_gaps *gaps) { return gaps->work >= price_of(gaps, gaps->hold) ? gaps->hold : 0; }

void aq_note_gap(struct aq_gaps *gaps, int64_t gap) {
    if (gap <= 0) return;
    gaps->work = aq_clamp(gaps->work - price_of(gaps, aq_min(gap, gaps->hold)), 0, price_of(gaps, MOST_SAVED));
    /* A prefill leaves dozens of short gaps, which must not make us forget the long ones between tokens. */
    if (gaps->count++ % (gaps->against_lower ? 128 : 16) == 0) {
        gaps->longest[1] = gaps->longest[0];
        gaps->longest[0] = 0;
    }
    gaps->bridgeable = gaps->bridgeable << 1 | (gap < AQ_LONGEST_HOLD);
    if (gap < AQ_LONGEST_HOLD) gaps->longest[0] = aq_max(gaps->longest[0], gap);

    bool often = 3 * __builtin_popcount(gaps->bridgeable) >= aq_min(gaps->count, 32);
    gaps->hold = often ? aq_min(aq_max(gaps->longest[0], gaps->longest[1]) * 3 / 2 + AQ_LINGER, AQ_LONGEST_HOLD) : 0;
}
