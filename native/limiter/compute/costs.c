#include "costs.h"

#include <stdlib.h>

/* On an H200 the shortest kernels follow each other every 1.8 us, and two events around one add 2.2. */
#define SHORTEST_WORK (2 * AQ_US)
#define TIME_OF_EVENTS (2 * AQ_US)
/* An event that passes sooner than this after it was recorded had no work to wait for, so it cannot time any. */
#define LEAST_VISIBLE (1 * AQ_US)
#define LONGEST_RECORDING (8 * AQ_US) /* beyond that the host was interrupted */
/* A launch that takes the host longer was interrupted or had to load code, which blurs its timing. */
#define USUAL_LAUNCH (20 * AQ_US)
/* Work is timed about once in this much variation, so erratic work is timed always and steady work rarely. */
#define VARIATION_PER_SAMPLE (200 * AQ_US)
/* Steady work is timed once in this many launches, or in this much of its time where that is rarer: timing
 * costs the host as much as several launches, and the shortest kernels are the ones that the host holds up. */
#define RAREST_SAMPLE 512
#define WORK_PER_SAMPLE (2 * AQ_MS)

static uint64_t any_shape(struct aq_work work) { return aq_key_of((struct aq_work){.what = work.what}); }

int64_t aq_guess_cost(struct aq_costs *costs, struct aq_work work) {
    struct aq_cost *similar = work.in_call ? NULL : aq_find_cost(costs, any_shape(work));
    return similar ? similar->mean : -1;
}

static void add_sample(struct aq_costs *costs, uint64_t key, int64_t sample, bool disturbed) {
    struct aq_cost *cost = aq_find_cost(costs, key);
    if (!cost) {
        struct aq_cost *pair = &costs->entries[key % AQ_COST_ENTRIES - 1];
        pair[1] = pair[0];
        pair[0] = (struct aq_cost){key, sample, .least = sample, .samples = 1, .doubtful = disturbed};
        return;
    }
    if (cost->doubtful && (!disturbed || sample < cost->mean / 2)) {
        *cost = (struct aq_cost){key, sample, .least = sample, .samples = 1, .doubtful = disturbed};
        return;
    }
    int64_t error = sample - cost->mean;
    cost->samples += cost->samples < RAREST_SAMPLE;
    cost->mean += error / aq_min(cost->samples, 4);
    cost->least = aq_min(sample, cost->least + (sample - cost->least) / 32);
    cost->spread = aq_max(llabs(error), cost->spread - cost->spread / 4);
    if (cost->spread > VARIATION_PER_SAMPLE) cost->until_sample = 0;
}

struct aq_timing aq_without_events(struct aq_timing timing, int64_t recording) {
    if (timing.elapsed - timing.starved > LEAST_VISIBLE)
        timing.starved -= aq_clamp(recording, 0, aq_min(timing.starved, LONGEST_RECORDING));
    /* The events' own time passes during any wait for the host. */
    timing.starved = aq_clamp(TIME_OF_EVENTS, timing.starved, timing.elapsed);
    return timing;
}

int64_t aq_learn_cost(struct aq_costs *costs, struct aq_work work, struct aq_timing timing) {
    struct aq_cost *known = aq_find_cost(costs, aq_key_of(work));
    /* The GPU nearly always does wait for a launch, while a neighbour only may have come between. */
    int64_t sample = timing.elapsed - timing.starved;
    if (known) sample = aq_clamp(known->mean, aq_least_busy(timing), timing.starved > USUAL_LAUNCH ? timing.elapsed : sample);
    sample = aq_max(sample, SHORTEST_WORK);
    add_sample(costs, aq_key_of(work), sample, timing.disturbed > 0);
    add_sample(costs, any_shape(work), sample, timing.disturbed > 0);
    return sample;
}

void aq_plan_sample(struct aq_costs *costs, struct aq_cost *cost) {
    int64_t rarest = aq_max(RAREST_SAMPLE, WORK_PER_SAMPLE / cost->mean);
    int64_t interval = aq_min(VARIATION_PER_SAMPLE / (cost->spread / 16 + 1) * (cost->spread <= VARIATION_PER_SAMPLE),
                              aq_min((int64_t)cost->samples * cost->samples, rarest));
    /* At random, so that the samples cannot fall into step with a pattern in the program. */
    cost->until_sample = (uint32_t)(aq_mix(++costs->draws) % (uint64_t)(2 * interval + 1));
}
