/* The rules for turns, played out on a fake clock. */
#include "compute/turns.h"

#include <string.h>

#include "check.h"
#include "compute/tuning.h"
#include "grant.h"

enum { MOST = 16 };
#define TICK (100 * AQ_US)

struct tenant {
    int percent, priority;
    int64_t kernel;       /* how long one piece of work takes */
    int64_t on, off;      /* it has work for `on` of GPU time, and then none for `off` */
    int64_t from, frozen; /* when it starts, and when it stops dead with its claim as it stands */
    struct aq_record_head head;
    struct aq_claim_tail tail;
    int64_t left, worked, resumes, used, waiting_since, longest_wait;
};

static struct tenant tenants[MOST];
static size_t count;
static int64_t now;

static size_t look_around(size_t own, struct aq_claim *self, struct aq_claim *others) {
    size_t found = 0;
    CHECK(aq_read_claim(&tenants[own].head, own, now, self));
    aq_read_tail(self, &tenants[own].tail, now);
    for (size_t i = 0; i < count; i++)
        if (i != own && aq_read_claim(&tenants[i].head, i, now, &others[found]))
            aq_read_tail(&others[found++], &tenants[i].tail, now);
    return found;
}

static void publish(struct tenant *tenant, bool running, bool waiting) {
    tenant->head.leases[AQ_RUNNING] = running ? now + AQ_LEASE : 0;
    tenant->head.leases[AQ_WAITING] = waiting ? now + AQ_LEASE : 0;
    tenant->head.active_at = now;
}

static void serve_floor(struct tenant *tenant, int64_t held, int64_t idle) {
    bool has_higher = false;
    for (size_t i = 0; i < count; i++) has_higher |= tenants[i].head.priority > tenant->head.priority;
    int64_t served = aq_after_serving(tenant->tail.floor_served_until, tenant->percent, held, idle, now);
    tenant->tail.floor_served_until = has_higher ? served : now;
}

static void ask(size_t own) {
    struct tenant *tenant = &tenants[own];
    struct aq_claim self, others[MOST];
    size_t found = look_around(own, &self, others);
    if (!aq_contends(&self)) {
        tenant->head.virtual_time = aq_seal(self.virtual_time = aq_on_waking(&self, others, found, now));
        tenant->waiting_since = now;
        serve_floor(tenant, 0, now - self.active_at);
    }
    bool goes = aq_whom_to_wait_for(&self, others, found) < 0;
    if (!goes && self.leases[AQ_RUNNING]) tenant->waiting_since = now;
    if (goes && !self.leases[AQ_RUNNING]) tenant->longest_wait = aq_max(tenant->longest_wait, now - tenant->waiting_since);
    if (goes) tenant->left = tenant->kernel ?: AQ_MS;
    publish(tenant, goes, !goes);
}

static void work(size_t own) {
    struct tenant *tenant = &tenants[own];
    struct aq_claim self, others[MOST];
    size_t found = look_around(own, &self, others);
    if (!aq_is_on_floor(&self)) tenant->head.virtual_time = aq_seal(aq_after_holding(&self, others, found, TICK));
    serve_floor(tenant, TICK, 0);
    tenant->used += TICK;
    tenant->worked += TICK;
    tenant->left -= TICK;
    bool rests = !tenant->left && tenant->on && tenant->worked >= tenant->on;
    if (rests) tenant->resumes = now + tenant->off, tenant->worked = 0;
    publish(tenant, !rests, false);
}

#define PLAY(seconds, ...) play(seconds, (struct tenant[]){__VA_ARGS__}, AQ_COUNT(((struct tenant[]){__VA_ARGS__})))

static void play(int seconds, const struct tenant *cast, size_t size) {
    const int64_t start = 1000 * AQ_SECOND;
    memcpy(tenants, cast, (count = size) * sizeof *cast);
    for (struct tenant *tenant = tenants; tenant < tenants + count; tenant++) {
        tenant->head.magic = AQ_RECORD_MAGIC;
        tenant->head.version = AQ_RECORD_VERSION;
        tenant->head.percent = (uint32_t)tenant->percent;
        tenant->head.priority = (uint16_t)(tenant->priority ?: AQ_PRIORITY_NORMAL);
        tenant->resumes = start + tenant->from;
    }
    for (now = start; now < start + seconds * AQ_SECOND; now += TICK)
        for (size_t i = 0; i < count; i++) {
            if (now < tenants[i].resumes || (tenants[i].frozen && now >= start + tenants[i].frozen)) continue;
            if (!tenants[i].left) ask(i);
            if (tenants[i].left) work(i);
        }
}

static double percent_of(size_t index) {
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) total += tenants[i].used;
    return 100.0 * (double)tenants[index].used / (double)total;
}

static void shares(void) {
    PLAY(10, {.percent = 10}, {.percent = 30}, {.percent = 60});
    CHECK(NEAR(percent_of(0), 10, 0.3) && NEAR(percent_of(1), 30, 0.3) && NEAR(percent_of(2), 60, 0.3));
    CHECK(NEAR(tenants[0].used + tenants[1].used + tenants[2].used, 10 * AQ_SECOND, 100 * AQ_MS));

    PLAY(30, {.percent = 10, .kernel = 100 * AQ_MS}, {.percent = 30, .kernel = TICK}, {.percent = 60, .kernel = 3 * AQ_MS});
    CHECK(NEAR(percent_of(0), 10, 0.5) && NEAR(percent_of(1), 30, 0.5));

    /* A trainer's short break between steps does not cost it its share. */
    PLAY(10, {.percent = 90, .on = 20 * AQ_MS, .off = 2 * TICK}, {.percent = 10});
    CHECK(NEAR(percent_of(0), 90, 1.5));

    PLAY(10, {.percent = 50}, {0}, {0});
    CHECK(NEAR(percent_of(0), 50, 0.3) && NEAR(percent_of(1), 25, 0.3));
    PLAY(10, {.percent = 100}, {0});
    CHECK(NEAR(percent_of(1), 2, 0.3));

    play(8, (struct tenant[MOST]){0}, MOST);
    for (size_t i = 0; i < MOST; i++) CHECK(NEAR(percent_of(i), 6.25, 0.25));
}

static void waking(void) {
    /* Five idle seconds earn nothing, and the borrowed time comes back within one turn. */
    PLAY(10, {.percent = 50}, {.percent = 50, .from = 5 * AQ_SECOND});
    CHECK(NEAR(tenants[1].used, 2500 * AQ_MS, 30 * AQ_MS));
    PLAY(5, {.percent = 20}, {.percent = 80, .on = 3 * AQ_MS, .off = 17 * AQ_MS});
    CHECK(tenants[1].longest_wait <= AQ_QUANTUM + 2 * AQ_MS && tenants[1].used > 700 * AQ_MS);
}

static void priorities(void) {
    PLAY(5, {.priority = AQ_PRIORITY_HIGH, .percent = 1}, {0});
    CHECK(tenants[1].used == 0);
    PLAY(2, {.priority = AQ_PRIORITY_HIGH, .on = 3 * AQ_MS, .off = 17 * AQ_MS}, {0}, {.priority = AQ_PRIORITY_LOW});
    CHECK(tenants[0].longest_wait == 0 && percent_of(1) > 84 && tenants[2].used == 0);
}

/* Over 40 s, of which the first two may go unserved. */
static bool has_its_floor(size_t index) {
    int64_t due = tenants[index].percent * 400 * AQ_MS;
    return tenants[index].used > due * 92 / 100 && tenants[index].used <= due;
}

static void floors(void) {
    PLAY(40, {.priority = AQ_PRIORITY_HIGH}, {.percent = 30});
    CHECK(has_its_floor(1));
    PLAY(40, {.priority = AQ_PRIORITY_HIGH, .percent = 40}, {.percent = 30}, {.priority = AQ_PRIORITY_LOW, .percent = 5}, {0});
    CHECK(has_its_floor(1) && has_its_floor(2) && percent_of(0) > 64 && tenants[3].used == 0);
    PLAY(40, {.priority = AQ_PRIORITY_HIGH}, {.percent = 60}, {.percent = 40});
    CHECK(has_its_floor(1) && has_its_floor(2) && tenants[0].used > 2500 * AQ_MS);

    /* A floor comes out of the time that nobody has booked, and not out of a higher tenant's percent. */
    PLAY(40, {.priority = AQ_PRIORITY_HIGH, .percent = 50}, {.priority = AQ_PRIORITY_HIGH}, {.percent = 40});
    CHECK(percent_of(0) >= 50 && percent_of(1) >= 10 && has_its_floor(2));

    /* One that waits for its floor looks again soon, whomever it watches. */
    struct aq_claim high = {.priority = AQ_PRIORITY_HIGH, .leases[AQ_WAITING] = now + AQ_LEASE};
    struct aq_claim owed = {.priority = AQ_PRIORITY_NORMAL, .percent = 30};
    CHECK(aq_patience_with(&owed, &high, now) >= AQ_LEASE);
    owed.arrears = AQ_ARREARS_BEFORE_HIGH;
    CHECK(aq_patience_with(&owed, &high, now) <= AQ_KEEPER_NAP);

    /* Requests that leave enough between them are never cut into, even where others want that time too. */
    PLAY(40, {.priority = AQ_PRIORITY_HIGH, .on = 1500 * AQ_MS, .off = 800 * AQ_MS}, {.percent = 30});
    CHECK(tenants[0].longest_wait == 0 && percent_of(1) > 30);
    PLAY(40, {.priority = AQ_PRIORITY_HIGH, .on = 60 * AQ_MS, .off = 40 * AQ_MS}, {.percent = 30}, {0});
    CHECK(tenants[0].longest_wait == 0 && has_its_floor(1));
    PLAY(40, {.priority = AQ_PRIORITY_HIGH, .on = 60 * AQ_MS, .off = 40 * AQ_MS}, {.priority = AQ_PRIORITY_LOW, .percent = 30}, {0});
    CHECK(tenants[0].longest_wait == 0 && has_its_floor(1));

    /* Time in which it wanted nothing is not owed. */
    PLAY(6, {.priority = AQ_PRIORITY_HIGH}, {.percent = 30, .from = 4500 * AQ_MS});
    CHECK(tenants[1].used == 0);
}

/* Stopped at every point of its turn and of its wait, a tenant costs the other less than 100 ms. */
static void faults(void) {
    for (int priority = AQ_PRIORITY_NORMAL; priority <= AQ_PRIORITY_HIGH; priority++)
        for (int64_t frozen = 100 * AQ_MS; frozen < 150 * AQ_MS; frozen += AQ_MS) {
            PLAY(1, {.priority = priority, .frozen = frozen}, {0});
            CHECK(tenants[1].used >= AQ_SECOND - tenants[0].used - 60 * AQ_MS);
        }
    _Static_assert(AQ_LEASE + AQ_LEASE / 2 < 100 * AQ_MS && AQ_LONGEST_EXCLUSIVE < 100 * AQ_MS, "the bound on a fault");
}

static void damaged_records(void) {
    PLAY(1, {0});
    struct aq_claim claim;
    for (int round = 0; round < 200000; round++) {
        struct aq_record_head head;
        memcpy(&head, &tenants[0].head, sizeof head);
        for (int bytes = 1 + rand() % 16; bytes > 0; bytes--) ((char *)&head)[rand() % (int)sizeof head] = (char)rand();
        if (!aq_read_claim(&head, 1, now, &claim)) continue;
        for (int lease = 0; lease < AQ_LEASES; lease++) CHECK(claim.leases[lease] < now + 100 * AQ_MS);
        CHECK(claim.percent <= 100 && claim.active_at <= now);
    }
    tenants[0].head.virtual_time = 0;
    CHECK(aq_read_claim(&tenants[0].head, 1, now, &claim) && !aq_contends(&claim));
}

static void wrapping(void) {
    uint64_t nearly_full = aq_seal(((uint64_t)1 << 48) - 1000000);
    PLAY(5, {.percent = 25, .head.virtual_time = nearly_full}, {.percent = 75, .head.virtual_time = nearly_full});
    CHECK(NEAR(percent_of(0), 25, 0.5));
}

static void light_tenants(void) {
    struct aq_claim light = {.id = 1, .percent = 20, .priority = AQ_PRIORITY_NORMAL, .light = true, .leases = {1}};
    struct aq_claim heavy = {.id = 2, .percent = 60, .priority = AQ_PRIORITY_NORMAL, .leases = {1}};
    struct aq_claim low = {.id = 3, .priority = AQ_PRIORITY_LOW};
    CHECK(aq_whom_to_wait_for(&light, &heavy, 1) < 0 && aq_whom_to_wait_for(&heavy, &light, 1) < 0);
    CHECK(aq_whom_to_wait_for(&low, &light, 1) == 0);
    CHECK(aq_fair_part_of(&light, &low, 1).percent == 0);

    struct aq_fair_part part = aq_fair_part_of(&light, &heavy, 1);
    CHECK(part.percent == 25 && aq_cost_of_switches(part, 25, 10 * AQ_MS) == AQ_MS);
    CHECK(aq_cost_of_switches(part, 20, 10 * AQ_MS) == AQ_MS / 2 && aq_cost_of_switches(part, 10, 10 * AQ_MS) == 0);
    CHECK(aq_cost_of_switches(part, 25, 3600 * AQ_SECOND) < 10 * AQ_MS);

    heavy.light = true;
    part = aq_fair_part_of(&light, &heavy, 1);
    CHECK(part.percent == 25 && aq_cost_of_switches(part, 25, 10 * AQ_MS) == 0);
}

/* The driver gives each of two tenants a step in turn, unless it waits. Returns the first's percent of the work. */
static double serve_in_slices(struct aq_claim *two, int64_t first_step, int64_t second_step, int *waits) {
    int64_t steps[] = {first_step, second_step}, used[2] = {0};
    *waits = 0;
    for (int own = 0; own < 2; own++) two[own].brief = true, two[own].leases[AQ_RUNNING] = 1;
    for (int round = 0; round < 100000; round++) {
        int own = round % 2;
        bool goes = aq_whom_to_wait_for(&two[own], &two[1 - own], 1) < 0;
        if (goes) two[own].virtual_time = aq_after_holding(&two[own], &two[1 - own], 1, steps[own]);
        used[own] += goes * steps[own];
        *waits += !goes;
    }
    return 100.0 * (double)used[0] / (double)(used[0] + used[1]);
}

static void brief_tenants(void) {
    int waits;
    serve_in_slices((struct aq_claim[2]){{.id = 1}, {.id = 2}}, 500 * AQ_US, 530 * AQ_US, &waits);
    CHECK(waits == 0);
    CHECK(NEAR(serve_in_slices((struct aq_claim[2]){{.id = 1}, {.id = 2}}, 200 * AQ_US, 2 * AQ_MS, &waits), 50, 2.5));
    CHECK(NEAR(serve_in_slices((struct aq_claim[2]){{.percent = 75}, {.id = 2, .percent = 25}}, AQ_MS, AQ_MS, &waits), 75, 2.5));
}

static void checks(void) {
    struct aq_claim behind = {.id = 1, .brief = true, .leases = {1}}, ahead = behind;
    ahead.id = 2;
    CHECK(!aq_has_cause_to_check(&behind, &ahead, 1));
    ahead.virtual_time = 1000000;
    CHECK(aq_has_cause_to_check(&behind, &ahead, 1) && aq_has_cause_to_check(&ahead, &behind, 1));
    ahead.checking = true;
    CHECK(aq_whom_to_wait_for(&ahead, &behind, 1) < 0 && aq_whom_to_wait_for(&behind, &ahead, 1) == 0);
    CHECK(aq_patience_with(&behind, &ahead, now) == AQ_KEEPER_NAP);
    behind.checking = true;
    CHECK(aq_whom_to_wait_for(&ahead, &behind, 1) == 0 && aq_whom_to_wait_for(&behind, &ahead, 1) < 0);
}

/* The one behind waits for the check, and the one that takes turns waits for the one behind. */
static void a_check_beside_an_equal_that_takes_turns_leaves_someone_to_run(void) {
    struct aq_claim behind = {.id = 1, .brief = true, .leases[AQ_WAITING] = 1};
    struct aq_claim by_turns = {.id = 2, .virtual_time = 1000, .leases[AQ_WAITING] = 1};
    struct aq_claim checker = {.id = 3, .brief = true, .checking = true, .virtual_time = 1000000, .leases[AQ_WAITING] = 1};
    CHECK(aq_whom_to_wait_for(&behind, (struct aq_claim[]){by_turns, checker}, 2) == 1);
    CHECK(aq_whom_to_wait_for(&by_turns, (struct aq_claim[]){behind, checker}, 2) == 0);
    CHECK(aq_whom_to_wait_for(&checker, (struct aq_claim[]){behind, by_turns}, 2) < 0);
    by_turns.leases[AQ_RUNNING] = 1;
    CHECK(aq_whom_to_wait_for(&checker, (struct aq_claim[]){behind, by_turns}, 2) == 1);
}

enum { RUNS = 1 << AQ_RUNNING, WAITS = 1 << AQ_WAITING, OVERRUNS = 1 << AQ_OVERRUNNING };
static struct aq_claim pair[2];

static void set_leases(struct aq_claim *claim, int leases) {
    for (int lease = 0; lease < AQ_LEASES; lease++) claim->leases[lease] = leases >> lease & 1;
}

/* Plays out ten seconds of the driver's time slices between a weight of 2 and one of 100. */
static void share_by_slices(int small, int large) {
    pair[0] = (struct aq_claim){.id = 1};
    pair[1] = (struct aq_claim){.id = 2, .percent = 100};
    set_leases(&pair[0], small);
    set_leases(&pair[1], large);
    for (int step = 0; step < 20000; step++)
        pair[step % 2].virtual_time = aq_after_holding(&pair[step % 2], &pair[1 - step % 2], 1, AQ_MS / 2);
}

/* How long the small one then waits for a turn, with the large one at work. */
static int64_t wait_of_small(int leases) {
    set_leases(&pair[0], leases);
    for (int64_t waited = 0; waited < 100 * AQ_SECOND; waited += AQ_MS) {
        set_leases(&pair[1], WAITS);
        if (aq_whom_to_wait_for(&pair[0], &pair[1], 1) < 0) return waited;
        set_leases(&pair[1], RUNS);
        pair[1].virtual_time = aq_after_holding(&pair[1], &pair[0], 1, AQ_MS);
        if (leases & OVERRUNS) pair[0].virtual_time = aq_after_holding(&pair[0], &pair[1], 1, AQ_MS);
    }
    return INT64_MAX;
}

static void time_slices(void) {
    share_by_slices(RUNS, OVERRUNS);
    CHECK(wait_of_small(WAITS) < 100 * AQ_MS);
    share_by_slices(OVERRUNS, RUNS);
    CHECK(NEAR(wait_of_small(WAITS), AQ_LONGEST_DEBT, 20 * AQ_MS));
    share_by_slices(OVERRUNS, RUNS);
    CHECK(NEAR(wait_of_small(WAITS | OVERRUNS), AQ_LONGEST_DEBT, 20 * AQ_MS));

    /* A hung tenant changes nothing between two others. */
    struct aq_claim self = {.percent = 10, .virtual_time = 1000000000}, others[] = {self, {.percent = 80}};
    set_leases(&self, RUNS);
    set_leases(&others[0], WAITS);
    set_leases(&others[1], OVERRUNS);
    CHECK(aq_after_holding(&self, others, 2, AQ_MS) == aq_after_holding(&self, others, 1, AQ_MS));
}

static int claimed(int booked, uint8_t in_turn) {
    struct aq_claim claim = {.percent = booked};
    aq_read_tail(&claim, &(struct aq_claim_tail){.percent_in_turn = in_turn}, now);
    return claim.percent;
}

static void turns_at_the_memory(void) {
    CHECK(claimed(25, 50) == 50 && claimed(25, 0) == 25 && claimed(25, 255) == 100 && claimed(0, 50) == 0);
}

static void polling(void) {
    now = 10 * AQ_SECOND;
    struct aq_claim resting = {.active_at = now - 50 * AQ_MS}, waiting = resting, party = resting;
    waiting.leases[AQ_WAITING] = now + AQ_MS;
    party.party = 1;
    CHECK(!aq_needs_polling(&resting, true, now) && aq_needs_polling(&resting, false, now));
    CHECK(aq_needs_polling(&waiting, true, now) && aq_needs_polling(&party, true, now));
    CHECK(!aq_needs_polling(&party, false, now + AQ_SECOND));
}

int main(void) {
    shares();
    waking();
    priorities();
    floors();
    faults();
    damaged_records();
    wrapping();
    light_tenants();
    brief_tenants();
    checks();
    a_check_beside_an_equal_that_takes_turns_leaves_someone_to_run();
    time_slices();
    turns_at_the_memory();
    polling();
}
