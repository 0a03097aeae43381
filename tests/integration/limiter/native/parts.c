/* The cap's account, the cost estimates, the hash table and the grant reader, each on its own. */
#include <string.h>

#include "check.h"
#include "compute/cap.h"
#include "compute/costs.h"
#include "grant.h"

static struct aq_record record;
static const int64_t START = 1000 * AQ_SECOND;

static void the_cap_holds_for_any_kernel_length(void) {
    for (int cap = 10; cap <= 90; cap += 20)
        for (int64_t kernel = 30 * AQ_US; kernel < AQ_SECOND; kernel *= 7) {
            memset(&record, 0, sizeof record);
            int64_t now = START, used = 0;
            for (; used < 3 * AQ_SECOND; used += kernel, now += kernel) {
                now += aq_max(aq_debt(&record, cap, now), 0);
                aq_charge_interval(&record, cap, now, now + kernel);
            }
            now += aq_debt(&record, cap, now);
            CHECK(NEAR(100.0 * (double)used / (double)(now - START), cap, 0.3));
        }
}

static void credit_is_bounded_and_covers_a_half_idle_program(void) {
    memset(&record, 0, sizeof record);
    aq_debt(&record, 75, START);
    for (int64_t now = START + 400 * AQ_MS; now < START + 20 * AQ_SECOND; now += 800 * AQ_MS) {
        aq_charge_interval(&record, 75, now, now + 400 * AQ_MS);
        CHECK(aq_debt(&record, 75, now + 400 * AQ_MS) <= 0);
    }
    CHECK(aq_debt(&record, 25, START + 3600 * AQ_SECOND) == -500 * AQ_MS);
}

static void overlapping_work_is_charged_once_in_any_order(void) {
    memset(&record, 0, sizeof record);
    aq_charge_interval(&record, 0, START + 10 * AQ_MS, START + 20 * AQ_MS);
    aq_charge_interval(&record, 0, START, START + 50 * AQ_MS);
    aq_charge_interval(&record, 0, START + 40 * AQ_MS, START + 60 * AQ_MS);
    CHECK(NEAR(record.gpu_time, 60 * AQ_MS, 10 * AQ_US));
    aq_charge_interval(&record, 0, START + AQ_SECOND, START + 6 * AQ_SECOND); /* longer than the timeline */
    CHECK(NEAR(record.gpu_time, 5060 * AQ_MS, 300 * AQ_US));
}

static void costs_ignore_what_is_not_the_kernels(void) {
    static struct aq_costs costs;
    struct aq_work work = aq_kernel_work(&costs, 8, 1, 1, 256), wider = aq_kernel_work(&costs, 9, 1, 1, 256);
    CHECK(aq_guess_cost(&costs, work) < 0);
    /* The first launch loads code for 30 ms. */
    CHECK(aq_learn_cost(&costs, work, (struct aq_timing){30 * AQ_MS + 200 * AQ_US, 30 * AQ_MS, 0}) == 200 * AQ_US);
    CHECK(aq_learn_cost(&costs, work, (struct aq_timing){2200 * AQ_US, 0, 3 * AQ_MS}) == 200 * AQ_US);
    CHECK(aq_guess_cost(&costs, wider) == 200 * AQ_US && !aq_find_cost(&costs, aq_key_of(wider)));
    /* A first timing that took in a neighbour's time slice is dropped at the first better one. */
    aq_learn_cost(&costs, wider, (struct aq_timing){2200 * AQ_US, 0, 2200 * AQ_US});
    aq_learn_cost(&costs, wider, (struct aq_timing){30 * AQ_US, 0, 30 * AQ_US});
    CHECK(aq_find_cost(&costs, aq_key_of(wider))->mean == 30 * AQ_US);
    /* Work that turns erratic is timed at every launch. */
    CHECK(aq_learn_cost(&costs, work, (struct aq_timing){9 * AQ_MS, 0, 0}) == 9 * AQ_MS);
    struct aq_cost *cost = aq_find_cost(&costs, aq_key_of(work));
    aq_plan_sample(&costs, cost);
    CHECK(cost->until_sample == 0);
}

static int64_t cost_of(int64_t elapsed, int64_t starved, int64_t recording) {
    static struct aq_costs costs;
    memset(&costs, 0, sizeof costs);
    struct aq_timing timing = aq_without_events((struct aq_timing){elapsed, starved, 0}, recording);
    return aq_learn_cost(&costs, aq_kernel_work(&costs, 1, 1, 1, 1), timing);
}

/* The timings are an H200's, for kernels that take 7.1 and 1.8 us when they follow each other. */
static void a_short_kernel_costs_the_same_whether_it_was_queued_or_the_gpu_waited_for_it(void) {
    CHECK(NEAR(cost_of(9220, 0, 2360), 7100, 300) && NEAR(cost_of(3780, 0, 2130), 1800, 300));
    CHECK(NEAR(cost_of(12320, 7290, 2000), 7100, 300) && NEAR(cost_of(14120, 10710, 3890), 7100, 300));
    CHECK(NEAR(cost_of(11310, 11240, 3430), 1800, 300));
    /* A host that is held up while it records an event adds little. */
    CHECK(cost_of(AQ_MS + 4200, AQ_MS, AQ_MS) < 13 * AQ_US);
}

static uint32_t longest_wait_for_a_sample(int64_t duration) {
    struct aq_cost cost = {.mean = duration, .samples = 100};
    static struct aq_costs costs;
    uint32_t longest = 0;
    for (int draw = 0; draw < 1000; draw++) {
        aq_plan_sample(&costs, &cost);
        if (cost.until_sample > longest) longest = cost.until_sample;
    }
    return longest;
}

static void only_the_shortest_kernels_are_timed_more_rarely(void) {
    CHECK(NEAR(longest_wait_for_a_sample(1 * AQ_US), 4000, 100));
    CHECK(NEAR(longest_wait_for_a_sample(10 * AQ_US), 1024, 30));
    CHECK(NEAR(longest_wait_for_a_sample(1 * AQ_SECOND), 1024, 30));
}

static void the_table_agrees_with_an_array(void) {
    static bool present[3000];
    struct aq_table table = {0};
    for (int round = 0; round < 200000; round++) {
        size_t index = (size_t)rand() % AQ_COUNT(present);
        struct aq_entry *entry = aq_table_find(&table, (index + 1) << 21);
        CHECK((entry != NULL) == present[index] && (!entry || entry->owner == index));
        if (entry)
            aq_table_remove(&table, entry);
        else
            aq_table_add(&table, (index + 1) << 21)->owner = index;
        present[index] = !entry;
    }
    free(table.entries);
}

static void the_grant_reader_survives_any_damage(void) {
    static const char good[] = "aliquot-grant=1\ntenant=t\nlater=1\ngpu=GPU-a memory=4096 compute=25 burst=0 priority=high x=y\n";
    struct aq_grant grant;
    char text[sizeof good];
    CHECK(!aq_parse_grant(strcpy(text, good), &grant));
    const struct aq_share *share = &grant.gpus[0].share;
    CHECK(share->memory == 4096 && share->cap == 25 && share->priority == AQ_PRIORITY_HIGH);
    CHECK(strstr(aq_parse_grant(strcpy(text, "aliquot-grant=3\n"), &grant), "newer"));
    for (int round = 0; round < 100000; round++) {
        strcpy(text, good);
        for (int bytes = 1 + rand() % 4; bytes > 0; bytes--)
            text[rand() % (int)(sizeof good - 1)] = rand() % 2 ? good[rand() % (int)sizeof good] : (char)rand();
        if (aq_parse_grant(text, &grant)) continue;
        CHECK(share->memory >= 0 && share->percent <= 100 && !strchr(grant.tenant, '/') && !strchr(grant.gpus[0].uuid, '/'));
    }
}

int main(void) {
    the_cap_holds_for_any_kernel_length();
    credit_is_bounded_and_covers_a_half_idle_program();
    overlapping_work_is_charged_once_in_any_order();
    costs_ignore_what_is_not_the_kernels();
    a_short_kernel_costs_the_same_whether_it_was_queued_or_the_gpu_waited_for_it();
    only_the_shortest_kernels_are_timed_more_rarely();
    the_table_agrees_with_an_array();
    the_grant_reader_survives_any_damage();
}
