/* Whose turn it is. Pure: every tenant runs the same rules on the same claims and reaches the same answer.
 *
 * A tenant's virtual time advances, while it holds the turn, by the time held divided by its weight.
 * Among equal priorities the lowest virtual time goes next.
 *
 * A light tenant launches too slowly to fill a turn. It runs beside its equals, in the driver's time
 * slices, and is capped at its fair part of the GPU. Where it cuts into turns, that part also pays for the
 * switches of context.
 *
 * A brief tenant waits for each of its short steps, as a small model's server does. Among brief tenants the
 * driver's time slices serve better than turns, so one waits only while it is well ahead of another. That may be
 * because a cost is wrong, which time slices hide for all but the shortest kernels. So before that each in turn checks
 * its costs: the others wait until it has timed a whole step by itself.
 *
 * A booked percent is a floor. A tenant that higher priorities keep below it falls into arrears, and as
 * those grow it goes first before its equals, and then before each priority above its own. */
#pragma once

#include "record.h"

/* A record's head, checked. */
struct aq_claim {
    uint64_t id; /* breaks ties */
    int percent, priority;
    bool light, brief, checking, parked;
    int64_t leases[AQ_LEASES]; /* 0 where expired or not credible */
    bool has_virtual_time;
    uint64_t virtual_time;
    int64_t active_at;
    bool knows_floors; /* an older limiter does not yield to one */
    int64_t arrears;   /* for how long it has had none of its percent, or the like over a longer time */
    /* For groups.h. */
    uint64_t party;
    int64_t served_until, charged_until;
};

/* False for a head that is damaged or of another version: such a tenant delays nobody. */
bool aq_read_claim(const struct aq_record_head *head, uint64_t id, int64_t now, struct aq_claim *claim);
/* Adds what the rest of the record says. */
void aq_read_tail(struct aq_claim *claim, const struct aq_claim_tail *tail, int64_t now);

/* Virtual time is 48 bits that wrap, stored with a check so that stray bytes cannot pass for it. */
uint64_t aq_seal(uint64_t virtual_time);
bool aq_unseal(uint64_t sealed, uint64_t *virtual_time);

/* By how much virtual time `a` is ahead of `b`. */
int64_t aq_lead(uint64_t a, uint64_t b);
/* Tenants without a percent divide what the others have left, and so never starve. */
double aq_weight_among(int percent, int booked, int without_percent);

static inline bool aq_contends(const struct aq_claim *claim) {
    return claim->leases[AQ_RUNNING] || claim->leases[AQ_WAITING];
}

/* Whether its arrears put it before the tenants of its own priority, at least. */
bool aq_is_on_floor(const struct aq_claim *claim);
/* How far the floor has been served after holding the turn for `held` and wanting nothing for `idle`. */
int64_t aq_after_serving(int64_t served_until, int percent, int64_t held, int64_t idle, int64_t now);

/* The index of a neighbour for whom even queued work has to stop, or -1. */
int aq_whom_to_yield_to(const struct aq_claim *self, const struct aq_claim *others, size_t count);
/* The index of the neighbour to wait for, or -1 to go ahead. */
int aq_whom_to_wait_for(const struct aq_claim *self, const struct aq_claim *others, size_t count);
/* For how long a neighbour that we wait for can be trusted to announce any change. */
int64_t aq_patience_with(const struct aq_claim *self, const struct aq_claim *blocker, int64_t now);
/* Whether a higher priority that we do not yield to now may soon go before us, with no word where we are `watching`. */
bool aq_needs_polling(const struct aq_claim *higher, bool watching, int64_t now);
/* Whether it is brief, and so is every equal that has had work of late. */
bool aq_all_are_brief(const struct aq_claim *self, const struct aq_claim *others, size_t count, int64_t now);
/* Whether it is brief, and it or a brief equal will soon have to wait for the other. */
bool aq_has_cause_to_check(const struct aq_claim *self, const struct aq_claim *others, size_t count);

struct aq_fair_part {
    int percent;      /* 0 while no equal wants the GPU */
    bool among_turns; /* it cuts into the turns of an equal */
};

/* What is due to a light tenant. */
struct aq_fair_part aq_fair_part_of(const struct aq_claim *self, const struct aq_claim *others, size_t count);
/* The GPU time that it owes for switches of context, after `launching` for so long under the cap in force. */
int64_t aq_cost_of_switches(struct aq_fair_part part, int cap, int64_t launching);
/* Virtual time after holding the turn, or overrunning it, for `held` more nanoseconds. */
uint64_t aq_after_holding(const struct aq_claim *self, const struct aq_claim *others, size_t count, int64_t held);
/* Virtual time for a tenant that has work again. Time spent idle earns no credit. */
uint64_t aq_on_waking(const struct aq_claim *self, const struct aq_claim *others, size_t count, int64_t now);
