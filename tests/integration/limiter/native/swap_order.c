/* Who gives room to whom, on a clock of our own. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"
#include "swap/cgroup.h"
#include "swap/order.h"

#define GIB (1024 * AQ_MIB)
#define NOW (1000 * AQ_SECOND)
#define TICK (5 * AQ_MS)
#define TIME_PER_GIB (25 * AQ_MS)
enum { LOW = 1, NORMAL, HIGH };

static struct aq_card card;
static struct aq_verdict verdict;

static void begin(int64_t spare) { card.count = 0, card.spare = spare; }

static struct aq_borrower *add(int priority, int64_t borrowed, int64_t on_host) {
    struct aq_borrower *one = &card.all[card.count++];
    *one = (struct aq_borrower){card.count, priority, .booked = GIB, .on_card = GIB + borrowed, .on_host = on_host,
                                .movable = borrowed, .time_per_gib = TIME_PER_GIB};
    return one;
}

static struct aq_borrower *add_waiter(int priority, int64_t on_host, int64_t since) {
    struct aq_borrower *one = add(priority, 0, on_host);
    one->waiting_since = since;
    return one;
}

static int64_t owed(size_t index, int64_t now) { return aq_decide(&card, now, &verdict), verdict.owed[index]; }

static void the_idle_give_first_by_priority_and_then_by_how_long(void) {
    begin(GIB);
    add_waiter(NORMAL, 6 * GIB, NOW);
    add(LOW, 2 * GIB, 0)->busy_until = NOW + 1;
    add(NORMAL, 2 * GIB, 0)->busy_until = NOW - 10;
    add(NORMAL, 2 * GIB, 0)->busy_until = NOW - 20;
    add(LOW, 2 * GIB, 0)->busy_until = NOW - 1;
    add(HIGH, 2 * GIB, 0)->busy_until = NOW - 30;
    CHECK(owed(4, NOW) == 2 * GIB && owed(3, NOW) == 2 * GIB && owed(2, NOW) == GIB && !owed(1, NOW) && !owed(5, NOW));
    card.all[3].stuck = true;
    CHECK(!owed(3, NOW) && owed(2, NOW) == 2 * GIB && owed(5, NOW) == GIB);
}

static void a_higher_priority_shortens_a_turn_but_not_to_nothing(void) {
    begin(0);
    struct aq_borrower *waiter = add_waiter(HIGH, 8 * GIB, NOW), *holder = add(LOW, 8 * GIB, 0);
    holder->percent = 50, holder->whole_since = NOW, holder->busy_until = INT64_MAX;
    CHECK(!owed(1, NOW + 200 * AQ_MS) && owed(1, NOW + 250 * AQ_MS) == 8 * GIB);
    waiter->displaced = true; /* it has had its turn, so the other has its percent */
    CHECK(!owed(1, NOW + 3 * AQ_SECOND) && owed(1, NOW + 3200 * AQ_MS));
}

static void one_that_cannot_be_served_does_not_block_the_line(void) {
    begin(0);
    add_waiter(NORMAL, 8 * GIB, NOW - 2);
    add_waiter(NORMAL, 2 * GIB, NOW - 1);
    add(NORMAL, 6 * GIB, 0)->stuck = true;
    add(NORMAL, 2 * GIB, 0);
    CHECK(owed(3, NOW) == 2 * GIB && verdict.first == 1);
}

static void room_on_one_card_is_kept_for_one_that_is_ahead_on_another(void) {
    begin(0);
    add(NORMAL, 4 * GIB, 0)->waiting_since = NOW - 2;
    struct aq_borrower *other = add_waiter(NORMAL, 4 * GIB, NOW - 1);
    CHECK(!owed(0, NOW));
    other->waiting_since = NOW - 3;
    CHECK(owed(0, NOW) == 4 * GIB);
}

static void a_booking_waits_for_no_turn_and_a_lone_borrower_has_the_headroom(void) {
    begin(-GIB);
    struct aq_borrower *first = add(NORMAL, 4 * GIB, 0);
    first->whole_since = NOW, first->busy_until = INT64_MAX;
    CHECK(!aq_is_overdrawn(&card) && !owed(0, NOW) && aq_allowance(&card, &verdict, 0, NOW) > 100 * GIB);
    add(NORMAL, 4 * GIB, 0)->stuck = true;
    CHECK(aq_is_overdrawn(&card) && owed(0, NOW) == GIB && !aq_allowance(&card, &verdict, 0, NOW));
}

/* Tenants that are always busy do as they are told for ten minutes. Gives each one's part of the time, in percent. */
static void play(double *parts) {
    const int64_t step = GIB * TICK / TIME_PER_GIB, ticks = 600 * AQ_SECOND / TICK;
    memset(parts, 0, card.count * sizeof *parts);
    for (int64_t now = NOW; now < NOW + ticks * TICK; now += TICK) {
        aq_decide(&card, now, &verdict);
        for (size_t index = 0; index < card.count; index++) {
            struct aq_borrower *one = &card.all[index];
            int64_t moved = verdict.owed[index] ? -aq_min(verdict.owed[index], step)
                                                : aq_min(aq_min(one->on_host, step), aq_allowance(&card, &verdict, index, now));
            one->on_card += moved, one->movable += moved, one->on_host -= moved, card.spare -= moved;
            CHECK(card.spare >= 0 && one->movable >= 0);
            one->busy_until = now + 2 * TICK;
            if (moved < 0) one->displaced = true;
            if (one->on_host && !one->waiting_since) one->waiting_since = now;
            if (!one->on_host && one->waiting_since) one->waiting_since = 0, one->whole_since = now, one->displaced = false;
            if (!one->on_host && !moved) parts[index] += 100.0 / (double)ticks;
        }
    }
}

static void busy_tenants_take_turns_by_their_percents_and_work_most_of_the_time(void) {
    double parts[2];
    begin(8 * GIB);
    add(NORMAL, 0, 8 * GIB)->percent = 30;
    add(NORMAL, 0, 8 * GIB)->percent = 70;
    play(parts);
    double work = parts[0] + parts[1];
    CHECK(work > 91 && work < 96 && parts[0] / work > 0.29 && parts[0] / work < 0.31);
}

static void no_busy_tenant_starves(void) {
    for (int round = 0; round < 12; round++) {
        double parts[5];
        begin(8 * GIB);
        for (int count = 2 + rand() % 4; count > 0; count--) add(1 + rand() % 3, 0, (1 + rand() % 8) * GIB)->percent = rand() % 2 * 20;
        play(parts);
        for (size_t index = 0; index < card.count; index++) CHECK(parts[index] > (card.all[index].percent ? 14 : 2));
    }
}

static void those_on_the_card_divide_the_percents_of_those_who_wait(void) {
    begin(0);
    struct aq_borrower *holder = add(NORMAL, GIB, 0), *other = add(NORMAL, GIB, 0), *waiter = add_waiter(NORMAL, GIB, NOW - 1);
    add(NORMAL, 0, GIB)->percent = 5; /* it has no work */
    holder->percent = 10, other->percent = 30, waiter->percent = 20;
    holder->busy_until = NOW + 1;
    CHECK(aq_percent_in_turn(&card, 0, NOW) == 30 && aq_percent_in_turn(&card, 2, NOW) == 0);
    other->busy_until = NOW + 1;
    CHECK(aq_percent_in_turn(&card, 0, NOW) == 15 && aq_percent_in_turn(&card, 1, NOW) == 45);
    waiter->stopped = true;
    CHECK(aq_percent_in_turn(&card, 0, NOW) == 0);
}

static int64_t patience_after(int64_t before, bool missed, bool taker_waits, int64_t pause) {
    return aq_patience_after(before * AQ_MS, &(struct aq_departure){missed, taker_waits, pause * AQ_MS, 200 * AQ_MS}) / AQ_MS;
}

static void only_pauses_in_the_middle_of_work_are_waited_out(void) {
    CHECK(patience_after(10, true, true, 0) == 200 && patience_after(10, true, true, 150) == 300);
    CHECK(patience_after(10, true, true, 390) == 400 && patience_after(400, true, true, 0) == 400);
    CHECK(patience_after(10, true, true, 1300) == 3); /* it was idle, and happened to be called as it left */
    CHECK(patience_after(10, true, false, 220) == 10); /* it was called because the other had answered */
    CHECK(patience_after(400, false, true, 0) == 3);
}

static void an_idle_tenant_has_no_turn(void) {
    begin(0);
    add_waiter(NORMAL, 8 * GIB, NOW);
    struct aq_borrower *holder = add(NORMAL, 8 * GIB, 0);
    holder->whole_since = NOW, holder->busy_until = NOW + AQ_LEAST_PATIENCE;
    CHECK(!owed(1, NOW) && owed(1, NOW + AQ_LEAST_PATIENCE) == 8 * GIB);
}

static void put(const char *path, const char *text) {
    char folder[100];
    for (const char *end = path; (end = strchr(end + 1, '/'));) mkdir(strncat(strcpy(folder, ""), path, (size_t)(end - path)), 0700);
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void the_least_limit_of_any_cgroup_above_counts(void) {
    CHECK(aq_host_memory_limit(".") == INT64_MAX);
    put("proc/self/cgroup", "0::/a/b/c\n");
    put("sys/fs/cgroup/a/b/memory.max", "max\n");
    put("sys/fs/cgroup/a/memory.max", "4096\n");
    put("sys/fs/cgroup/memory.max", "8192\n");
    CHECK(aq_host_memory_limit(".") == 4096);
    put("proc/self/cgroup", "3:cpu:/x\n4:memory:/hidden/from/us\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "1024\n");
    CHECK(aq_host_memory_limit(".") == 1024);
}

/* It writes in the folder that it lies in. */
int main(int count, char **arguments) {
    CHECK(count == 1 && (*strrchr(arguments[0], '/') = '\0', chdir(arguments[0]) == 0));
    the_idle_give_first_by_priority_and_then_by_how_long();
    a_higher_priority_shortens_a_turn_but_not_to_nothing();
    one_that_cannot_be_served_does_not_block_the_line();
    room_on_one_card_is_kept_for_one_that_is_ahead_on_another();
    a_booking_waits_for_no_turn_and_a_lone_borrower_has_the_headroom();
    busy_tenants_take_turns_by_their_percents_and_work_most_of_the_time();
    no_busy_tenant_starves();
    those_on_the_card_divide_the_percents_of_those_who_wait();
    only_pauses_in_the_middle_of_work_are_waited_out();
    an_idle_tenant_has_no_turn();
    the_least_limit_of_any_cgroup_above_counts();
}
