/* What the gate learns from a program's rhythm, on a fake clock: gaps between tokens, and ranks' beats. */
#include "check.h"
#include "compute/beats.h"
#include "compute/gaps.h"
#include "compute/tuning.h"

static const int64_t START = 1000 * AQ_SECOND;
static int64_t bridged, held_idle;

static void step(struct aq_gaps *gaps, int64_t work, int64_t gap) {
    gaps->work += work;
    bridged += gap <= aq_hold_for(gaps);
    held_idle += aq_min(gap, aq_hold_for(gaps));
    aq_note_gap(gaps, gap);
}

static void a_request_is_one_stretch(void) {
    struct aq_gaps gaps = {0};
    bridged = held_idle = 0;
    for (int token = 1; token <= 800; token++) step(&gaps, 3 * AQ_MS, token % 8 ? 250 * AQ_US + rand() % 100000 : 40 * AQ_MS);
    CHECK(bridged == 699); /* all but the first */
    CHECK(aq_hold_for(&gaps) < 700 * AQ_US);
}

static void a_slow_hosts_tokens_are_one_stretch_against_lower_priorities_only(void) {
    for (int against_lower = 0; against_lower < 2; against_lower++) {
        struct aq_gaps gaps = {.against_lower = against_lower};
        bridged = 0;
        for (int token = 1; token <= 1000; token++) step(&gaps, 450 * AQ_US, token % 500 ? 1200 * AQ_US + rand() % 400000 : 60 * AQ_MS);
        CHECK(bridged == (against_lower ? 997 : 0));
    }
}

static void the_gap_after_a_prefill_is_not_forgotten_among_its_short_ones(void) {
    struct aq_gaps gaps = {.against_lower = true};
    for (int request = 0; request < 10; request++) {
        bridged = 0;
        for (int layer = 0; layer < 60; layer++) step(&gaps, 100 * AQ_US, 150 * AQ_US);
        for (int token = 1; token <= 8; token++) step(&gaps, 450 * AQ_US, token < 8 ? 1400 * AQ_US : 60 * AQ_MS);
    }
    CHECK(bridged == 67);
    for (int token = 0; token < 1000; token++) step(&gaps, 3 * AQ_MS, 200 * AQ_US);
    CHECK(aq_hold_for(&gaps) == 400 * AQ_US);
}

static void ticks_do_not_idle_the_card(void) {
    for (int64_t gap = 200 * AQ_US; gap < 100 * AQ_MS; gap *= 2) {
        struct aq_gaps gaps = {.against_lower = true};
        held_idle = 0;
        for (int tick = 0; tick < 1000; tick++) step(&gaps, gap / 10, gap);
        CHECK(held_idle == 0);
    }
    struct aq_gaps gaps = {.against_lower = true};
    held_idle = 0;
    for (int request = 0; request < 100; request++) step(&gaps, 3 * AQ_MS, 17 * AQ_MS);
    CHECK(held_idle == 0);
}

/* Returns what is charged for work from `start` to `end` that usually takes no time. */
static int64_t charged(struct aq_beats *beats, int cap, int64_t start, int64_t end) {
    int64_t beat = aq_judge_stall(beats, cap, end - start, start, end);
    if (beat) beats->in_doubt += beat - start;
    return end - (beat ?: start) + aq_settle_doubt(beats);
}

static void ranks_on_different_machines_resume_together(void) {
    const int64_t booted_later = 123456789;
    struct aq_beats one = {.stalled_at = START, .evidence = 1}, other = one;
    other.clock_offset = booted_later;
    for (int64_t due = START + AQ_SECOND; due < START + 20 * AQ_SECOND; due += 7 * AQ_MS) {
        int64_t end = aq_end_of_pause(&one, due, due - AQ_MS);
        CHECK(end >= due && end < due + 2 * AQ_BEAT);
        CHECK(aq_end_of_pause(&other, due - booted_later, due - booted_later - AQ_MS) == end - booted_later);
    }
    CHECK(aq_end_of_pause(&(struct aq_beats){0}, START + AQ_SECOND, START) == START + AQ_SECOND);
    struct aq_beats after_a_hiccup = {.stalled_at = START - 3 * AQ_SECOND, .evidence = -1};
    CHECK(aq_end_of_pause(&after_a_hiccup, START + AQ_MS, START) == START + AQ_MS);
}

static void waiting_for_a_paused_rank_is_free(void) {
    struct aq_beats own = {.has_paused = true, .evidence = -6}, peer = {0};
    int64_t now = START, paid = 0, waited = 0;
    for (int round = 0; round < 200; round++, now += 15 * AQ_MS) {
        peer.stalled_at = now;
        int64_t end = aq_end_of_pause(&peer, now + 20 * AQ_MS, now) + 2 * AQ_MS;
        paid += charged(&own, 25, now, end);
        waited += end - now;
        now = end;
    }
    CHECK(paid == 200 * 2 * AQ_MS && own.in_doubt == 0 && waited > 4 * AQ_SECOND);
}

static void work_of_any_length_is_paid_for(void) {
    for (int cap = 10; cap <= 90; cap += 20)
        for (int64_t length = 2 * AQ_MS; length < 400 * AQ_MS; length += length / 8) {
            struct aq_beats beats = {.has_paused = true};
            int64_t now = START, paid = 0;
            for (int round = 0; round < 1000; round++) {
                int64_t price = charged(&beats, cap, now, now + length);
                paid += price;
                now = aq_end_of_pause(&beats, now + aq_max(price * 100 / cap, length), now + length);
            }
            CHECK(paid >= 975 * length);
        }
}

int main(void) {
    a_request_is_one_stretch();
    a_slow_hosts_tokens_are_one_stretch_against_lower_priorities_only();
    the_gap_after_a_prefill_is_not_forgotten_among_its_short_ones();
    ticks_do_not_idle_the_card();
    ranks_on_different_machines_resume_together();
    waiting_for_a_paused_rank_is_free();
    work_of_any_length_is_paid_for();
}
