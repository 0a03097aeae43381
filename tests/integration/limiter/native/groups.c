/* The rules for overlap groups, played out on a fake clock. */
#include "compute/groups.h"

#include <string.h>

#include "check.h"
#include "compute/cap.h"
#include "compute/tuning.h"
#include "grant.h"

enum { MOST = 8 };
#define TICK (100 * AQ_US)
#define START (1000 * AQ_SECOND)

/* Each launches one piece of work after another. */
struct tenant {
    int group, percent, priority;
    int64_t kernel;
    int slowdown; /* while another member of its group has work too */
    bool large;   /* only such members slow the others down, if there is one */
    int64_t left, began, done;
    struct aq_cost cost;
    struct aq_lot lot;
};

static struct tenant tenants[MOST];
static struct aq_record records[MOST];
static size_t count;
static int64_t now, overlapped;

static struct aq_claim claim_of(size_t index) {
    struct aq_claim claim;
    CHECK(aq_read_claim(&records[index].head, index + 1, now, &claim));
    aq_read_tail(&claim, &records[index].tail, now);
    aq_read_membership(&claim, &records[index].membership, records[index].charged_until, now);
    return claim;
}

static size_t look_around(size_t own, struct aq_claim *self, struct aq_claim *others) {
    size_t found = 0;
    *self = claim_of(own);
    for (size_t i = 0; i < count; i++) {
        if (i == own) continue;
        struct aq_claim claim = claim_of(i), *party = claim.party && claim.party == self->party ? self : others;
        while (party != self && party < others + found && !(claim.party && party->party == claim.party)) party++;
        if (party != self && party == others + found)
            others[found++] = claim;
        else
            aq_merge_claim(party, &claim, now);
    }
    if (self->has_virtual_time) records[own].head.virtual_time = aq_seal(self->virtual_time);
    return found;
}

static void publish(size_t own, bool running) {
    records[own].head.leases[AQ_RUNNING] = running ? now + AQ_LEASE : 0;
    records[own].head.leases[AQ_WAITING] = running ? 0 : now + AQ_LEASE;
    records[own].head.active_at = now;
}

static void ask(size_t own) {
    struct aq_claim self, others[MOST];
    size_t found = look_around(own, &self, others);
    if (!aq_contends(&self)) records[own].head.virtual_time = aq_seal(self.virtual_time = aq_on_waking(&self, others, found, now));
    bool goes = aq_whom_to_wait_for(&self, others, found) < 0;
    publish(own, goes);
    if (!goes) return;
    if (!self.leases[AQ_RUNNING]) records[own].charged_until = now;
    tenants[own].left = tenants[own].kernel;
    records[own].launched_at = tenants[own].began = now;
}

static void work(size_t own, int slowdown) {
    struct tenant *tenant = &tenants[own];
    struct aq_claim self, others[MOST];
    size_t found = look_around(own, &self, others);
    int64_t end = now + TICK, held = aq_max(end - self.charged_until, 0);
    records[own].charged_until = end;
    records[own].head.virtual_time = aq_seal(aq_after_holding(&self, others, found, aq_price_of_turn(&tenant->lot, held)));
    publish(own, true);
    if ((tenant->left -= TICK / slowdown) > 0) return;
    tenant->left = 0;
    tenant->done += tenant->kernel;
    int64_t charged = aq_charge_interval(&records[own], 0, tenant->began, end);
    aq_note_solo_time(&tenant->lot, &tenant->cost, tenant->cost.mean = end - tenant->began, end);
    aq_note_served(&tenant->lot, (int)records[own].membership.discount, charged, aq_worth_of(&tenant->lot, &tenant->cost));
}

static const uint64_t *timeline_of(size_t index, const struct aq_tally *tally) {
    static uint64_t words[AQ_TALLY_WORDS];
    for (int i = 0; i < AQ_TALLY_WORDS; i++) words[i] = records[index].timeline[(tally->first_span + i) % AQ_TIMELINE_WORDS];
    return words;
}

static void review(size_t own) {
    struct aq_tally tally;
    uint64_t party = claim_of(own).party;
    int64_t fellows_at = 0;
    aq_begin_tally(&tally, now);
    for (size_t i = 0; i < count; i++) {
        if (i == own || !party || claim_of(i).party != party) continue;
        fellows_at = aq_max(fellows_at, records[i].launched_at);
        aq_tally_fellow(&tally, timeline_of(i, &tally), tenants[i].percent);
    }
    int discount = aq_discount_of(&tally, timeline_of(own, &tally), tenants[own].percent);
    if (discount >= 0) records[own].membership.discount = (uint32_t)discount;
    aq_judge_lot(&tenants[own].lot, &records[own].membership, fellows_at, now);
}

static int slowdown_of(size_t own, const bool *busy) {
    bool has_large = false, disturbed = false;
    for (size_t i = 0; i < count; i++) has_large |= tenants[i].large;
    for (size_t i = 0; i < count; i++)
        disturbed |= i != own && busy[i] && tenants[i].group == tenants[own].group && (tenants[i].large || !has_large);
    return disturbed && tenants[own].slowdown ? tenants[own].slowdown : 1;
}

#define PLAY(seconds, ...) play(seconds, (struct tenant[]){__VA_ARGS__}, AQ_COUNT(((struct tenant[]){__VA_ARGS__})))

/* The first two seconds do not count. */
static void play(int seconds, const struct tenant *cast, size_t size) {
    memcpy(tenants, cast, (count = size) * sizeof *cast);
    memset(records, 0, sizeof records);
    for (size_t i = 0; i < count; i++) {
        records[i].head.magic = AQ_RECORD_MAGIC;
        records[i].head.version = AQ_RECORD_VERSION;
        records[i].head.percent = (uint32_t)tenants[i].percent;
        records[i].head.priority = (uint16_t)(tenants[i].priority ?: AQ_PRIORITY_NORMAL);
        records[i].membership.group = (uint64_t)tenants[i].group;
        tenants[i].kernel = tenants[i].kernel ?: 5 * TICK;
    }
    for (now = START; now < START + (2 + seconds) * AQ_SECOND; now += TICK) {
        bool busy[MOST];
        for (size_t i = 0; i < count; i++) {
            if (now == START + 2 * AQ_SECOND) overlapped = records[i].gpu_time = tenants[i].done = 0;
            if ((now - START) / TICK % 500 == (int64_t)i * 37) review(i);
            if (!tenants[i].left) ask(i);
            busy[i] = tenants[i].left;
        }
        for (size_t i = 0; i < count; i++) {
            if (!busy[i]) continue;
            for (size_t other = 0; other < i; other++) overlapped += busy[other] && tenants[other].group != tenants[i].group;
            work(i, slowdown_of(i, busy));
        }
    }
}

/* Both are percents of the time played: of the work that it would have done alone, and what it was charged. */
static double speed(size_t index) { return 100.0 * (double)tenants[index].done / (double)(now - START - 2 * AQ_SECOND); }
static double charge(size_t index) { return 100.0 * (double)records[index].gpu_time / (double)(now - START - 2 * AQ_SECOND); }

static void a_group_is_one_tenant_with_the_sum_of_its_percents(void) {
    PLAY(3, {.group = 1, .percent = 10}, {.group = 1, .percent = 20, .kernel = 7 * TICK}, {.percent = 70});
    CHECK(NEAR(speed(0), 30, 1) && NEAR(speed(1), 30, 1) && NEAR(speed(2), 70, 1) && !overlapped);
    CHECK(NEAR(charge(0), 10, 1) && NEAR(charge(1), 20, 1) && NEAR(charge(2), 70, 1));

    PLAY(3, {.group = 1, .percent = 15}, {.group = 2, .percent = 35}, {.group = 1, .percent = 15}, {.group = 2, .percent = 35});
    CHECK(NEAR(speed(0), 30, 1) && NEAR(speed(1), 70, 1) && NEAR(speed(2), 30, 1) && NEAR(speed(3), 70, 1) && !overlapped);
}

static void members_that_gain_are_never_held_back(void) {
    struct tenant small = {.group = 1, .percent = 25, .slowdown = 2};
    PLAY(3, small, small, small, small);
    for (size_t i = 0; i < 4; i++) CHECK(NEAR(speed(i), 50, 0.1) && NEAR(charge(i), 25, 0.1));
}

static void a_member_keeps_its_priority(void) {
    PLAY(1, {.group = 1, .percent = 50, .priority = AQ_PRIORITY_HIGH}, {.group = 1, .percent = 50});
    CHECK(NEAR(speed(0), 100, 0.1) && speed(1) == 0);
}

static void members_that_are_short_get_their_percent_by_turns(void) {
    struct tenant small = {.group = 1, .percent = 25, .slowdown = 20}, large = {.group = 1, .percent = 75, .large = true, .kernel = 15 * TICK};
    PLAY(10, small, large);
    CHECK(NEAR(speed(0), 25.2, 0.3) && speed(1) > 74.5);

    /* They still overlap with each other. */
    large.percent = 50;
    PLAY(10, small, small, large);
    CHECK(NEAR(speed(0), 50, 1.5) && NEAR(speed(1), 50, 1.5) && speed(2) > 49.5);

    /* Each slows the other. */
    small.percent = 50;
    PLAY(10, small, small);
    CHECK(NEAR(speed(0), 50, 2) && NEAR(speed(1), 50, 2));
}

static void a_damaged_record_keeps_nobody_apart(void) {
    struct aq_membership membership = {.group = 1, .side = 77, .apart_until = INT64_MAX};
    CHECK(aq_side_of(&membership, START) == AQ_TOGETHER);
    membership.apart_until = START + 1;
    CHECK(!aq_party_of(&membership, AQ_PRIORITY_NORMAL, START) && aq_party_of(&membership, AQ_PRIORITY_NORMAL, START + 1));
}

static void a_member_that_sleeps_through_its_turn_does_not_idle_the_gpu(void) {
    struct aq_claim party = {.party = 1, .leases[AQ_WAITING] = START + AQ_LEASE};
    CHECK(aq_patience_with(&(struct aq_claim){0}, &party, START) <= AQ_KEEPER_NAP);
    /* One that runs announces the end of its work. */
    party.leases[AQ_RUNNING] = START + AQ_LEASE;
    CHECK(aq_patience_with(&(struct aq_claim){0}, &party, START) >= AQ_LEASE);
}

static void a_party_checks_its_costs_if_its_latest_member_does(void) {
    struct aq_claim idle = {.party = 1}, checker = {.party = 1, .active_at = START, .brief = true, .checking = true};
    struct aq_claim one_way = idle, other_way = checker;
    aq_merge_claim(&one_way, &checker, START);
    aq_merge_claim(&other_way, &idle, START);
    CHECK(one_way.checking && other_way.checking);
}

int main(void) {
    a_group_is_one_tenant_with_the_sum_of_its_percents();
    members_that_gain_are_never_held_back();
    a_member_keeps_its_priority();
    members_that_are_short_get_their_percent_by_turns();
    a_damaged_record_keeps_nobody_apart();
    a_member_that_sleeps_through_its_turn_does_not_idle_the_gpu();
    a_party_checks_its_costs_if_its_latest_member_does();
}
