#include "gaps.h"

#include "tuning.h"

#define MOST_SAVED (8 * AQ_LONGEST_HOLD)

/* A server whose host is slower than its GPU leaves that idle for most of each token. */
static int64_t price_of(const struct aq_gaps *gaps, int64_t idle) { return gaps->against_lower ? idle / 5 : 2 * idle; }

int64_t aq_hold_for(const struct aq_gaps *gaps) { return gaps->work >= price_of(gaps, gaps->hold) ? gaps->hold : 0; }

void aq_note_gap(struct aq_gaps *gaps, int64_t gap) {
    if (gap <= 0) return;
    gaps->work = aq_clamp(gaps->work - price_of(gaps, aq_min(gap, gaps->hold)), 0, price_of(gaps, MOST_SAVED));
    gaps->recent[gaps->count++ % AQ_GAPS_REMEMBERED] = gap;

    int64_t known = aq_min((int64_t)gaps->count, AQ_GAPS_REMEMBERED), bridgeable = 0, longest = 0;
    for (const int64_t *each = gaps->recent; each < gaps->recent + known; each++) {
        if (*each >= AQ_LONGEST_HOLD) continue;
        bridgeable++;
        longest = aq_max(longest, *each);
    }
    gaps->hold = 3 * bridgeable >= known ? aq_min(longest * 3 / 2 + AQ_LINGER, AQ_LONGEST_HOLD) : 0;
}
