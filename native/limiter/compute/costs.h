/* How long each piece of work takes, learned by timing a sample of its launches. */
#pragma once

#include "os.h"
#include "table.h"

/* Two words, so that each launch passes it in registers. */
struct aq_work {
    uint64_t what : 61; /* the kernel, the graph or the kind of copy */
    bool in_call : 1;   /* may be done before the call returns, as a copy from pageable memory is */
    bool over_bus : 1;  /* a copy of `shape` bytes that uses none of the GPU's cores */
    bool has_doors : 1; /* a graph that stops inside for a higher priority */
    uint64_t shape;     /* its grid or size */
};

static inline struct aq_work aq_kernel_work(const void *function, unsigned x, unsigned y, unsigned z, unsigned threads) {
    uint64_t shape = x ^ (uint64_t)y << 24 ^ (uint64_t)z << 40 ^ (uint64_t)threads << 52;
    return (struct aq_work){.what = (uintptr_t)function, .shape = shape};
}

static inline struct aq_work aq_graph_work(const void *graph, bool has_doors) {
    return (struct aq_work){.what = (uintptr_t)graph, .shape = 1, .has_doors = has_doors};
}

/* Sizes within an eighth of each other count as one. */
static inline struct aq_work aq_copy_work(const void *function, uint64_t size) {
    int dropped = 60 - __builtin_clzll(size | 8);
    return (struct aq_work){.what = (uintptr_t)function, .shape = (size >> dropped << dropped) + 1, .in_call = true};
}

struct aq_cost {
    uint64_t key;
    int64_t mean, spread; /* nanoseconds */
    int64_t least;        /* of late */
    uint16_t samples;
    bool doubtful;         /* so far only timed while neighbours may have come between */
    bool ran_alone;        /* it has been timed while no other member of its group had work */
    uint32_t until_sample; /* launches */
    /* In an overlap group, see groups.h. */
    int64_t fastest, timed_at;
};

enum { AQ_COST_ENTRIES = 8192 };

struct aq_costs {
    struct aq_cost entries[AQ_COST_ENTRIES];
    uint64_t draws;
};

static inline uint64_t aq_key_of(struct aq_work work) { return aq_mix(aq_mix(work.what) + work.shape) | 1; }

/* NULL for work that has never been timed. */
static inline struct aq_cost *aq_find_cost(struct aq_costs *costs, uint64_t key) {
    struct aq_cost *pair = &costs->entries[key % AQ_COST_ENTRIES - 1];
    return pair[0].key == key ? &pair[0] : pair[1].key == key ? &pair[1] : NULL;
}

/* For new work, what the same kernel took with another grid; -1 if there is no such thing either. */
int64_t aq_guess_cost(struct aq_costs *costs, struct aq_work work);
/* What two events say about the work between them. */
struct aq_timing {
    int64_t elapsed;
    int64_t starved;   /* the most that the GPU may have waited for the host to launch */
    int64_t disturbed; /* the most that it may have given to neighbours */
};

static inline int64_t aq_least_busy(struct aq_timing timing) {
    return aq_max(timing.elapsed - timing.starved - timing.disturbed, 0);
}

/* Corrects the timing of a single launch for its two events. The GPU does not wait for the launch while the host is
 * `recording` them, but it spends a little time on them itself. */
struct aq_timing aq_without_events(struct aq_timing timing, int64_t recording);
/* Takes in the timing of a single launch, and returns the best estimate of it. */
int64_t aq_learn_cost(struct aq_costs *costs, struct aq_work work, struct aq_timing timing);
/* It is timed at its next launch, and the next undisturbed timing replaces all that was learned. */
static inline void aq_doubt_cost(struct aq_cost *cost) {
    cost->doubtful = true;
    cost->until_sample = 0;
}

/* Draws when to time this work next. */
void aq_plan_sample(struct aq_costs *costs, struct aq_cost *cost);
