#include "groups.h"

#include <string.h>

#include "cap.h"
#include "tuning.h"

enum aq_side aq_side_of(const struct aq_membership *membership, int64_t now) {
    int64_t until = membership->apart_until;
    bool apart = until > now && until <= now + 2 * AQ_LONGEST_SPELL;
    return !apart ? AQ_TOGETHER : membership->side == AQ_AMONG_THE_SHORT ? AQ_AMONG_THE_SHORT : AQ_ALONE;
}

uint64_t aq_party_of(const struct aq_membership *membership, int priority, int64_t now) {
    uint64_t group = membership->group;
    enum aq_side side = aq_side_of(membership, now);
    return group && side != AQ_ALONE ? aq_mix(aq_mix(group) + (uint64_t)priority * 2 + side) | 1 : 0;
}

void aq_read_membership(struct aq_claim *claim, const struct aq_membership *membership, int64_t charged_until, int64_t now) {
    claim->party = aq_party_of(membership, claim->priority, now);
    claim->id = claim->party ?: claim->id;
    claim->charged_until = charged_until <= now + AQ_LEASE ? charged_until : 0;
}

/* Those who look at a party wait for its work to end, or else for it to begin. */
static int urgency(const struct aq_claim *claim) { return claim->leases[AQ_RUNNING] ? 2 : claim->leases[AQ_WAITING] != 0; }

bool aq_merge_claim(struct aq_claim *party, const struct aq_claim *fellow, int64_t now) {
    bool later = fellow->active_at > party->active_at;
    bool watched = urgency(fellow) != urgency(party) ? urgency(fellow) > urgency(party) : later;
    if (fellow->leases[AQ_RUNNING]) party->parked = fellow->parked && (party->parked || !party->leases[AQ_RUNNING]);
    for (int lease = 0; lease < AQ_LEASES; lease++) party->leases[lease] = aq_max(party->leases[lease], fellow->leases[lease]);
    if (later) {
        party->active_at = fellow->active_at;
        party->light = fellow->light;
        party->brief = fellow->brief;
        party->checking = fellow->checking;
    }
    /* Each member pays for the party from where the last one left off, so the furthest account is the party's. */
    if (fellow->has_virtual_time && (!party->has_virtual_time || aq_lead(fellow->virtual_time, party->virtual_time) > 0))
        party->virtual_time = fellow->virtual_time;
    party->has_virtual_time |= fellow->has_virtual_time;
    party->charged_until = aq_max(party->charged_until, fellow->charged_until);
    party->percent = (int)aq_min(party->percent + fellow->percent, 100);
    struct aq_claim_tail tail = {
        .floor_served_until = aq_max(party->served_until, fellow->served_until), .brief = party->brief, .checking = party->checking};
    aq_read_tail(party, &tail, now);
    return watched;
}

void aq_begin_tally(struct aq_tally *tally, int64_t now) {
    memset(tally->weights, 0, sizeof tally->weights);
    tally->first_span = aq_max(aq_span_at(now - AQ_LEASE) - AQ_TALLY_WORDS, 0);
}

void aq_tally_fellow(struct aq_tally *tally, const uint64_t *words, double weight) {
    for (int index = 0; index < AQ_TALLY_WORDS; index++)
        if (aq_sample_span(words[index], tally->first_span + index)) tally->weights[index] += (float)weight;
}

int aq_discount_of(const struct aq_tally *tally, const uint64_t *words, double weight) {
    double theirs = 0;
    int samples = 0;
    for (int index = 0; index < AQ_TALLY_WORDS; index++) {
        if (!aq_sample_span(words[index], tally->first_span + index)) continue;
        theirs += tally->weights[index] / (tally->weights[index] + weight);
        samples++;
    }
    return samples ? (int)(theirs / samples * AQ_WHOLE_DISCOUNT) : -1;
}

/* Whether a fellow had work then is known only at the next look, so the first timing of each stretch is dated. */
void aq_note_solo_time(const struct aq_lot *lot, struct aq_cost *cost, int64_t elapsed, int64_t now) {
    cost->fastest = aq_min(cost->fastest ?: INT64_MAX, aq_max(elapsed, 1));
    if (cost->timed_at < lot->solo_from) cost->timed_at = now;
}

int64_t aq_worth_of(struct aq_lot *lot, struct aq_cost *cost) {
    if (!cost->ran_alone && lot->solo_until > lot->solo_from) {
        if (cost->timed_at < lot->solo_from) cost->until_sample = 0;
        cost->ran_alone = cost->timed_at >= lot->solo_from && cost->timed_at <= lot->solo_until;
    }
    int64_t likely = aq_min(cost->fastest, cost->mean), sure = cost->ran_alone ? likely : aq_min(likely, AQ_TRUSTED_WORTH);
    lot->untimed += likely - sure;
    return sure;
}

void aq_note_served(struct aq_lot *lot, int discount, int64_t charged, int64_t worth) {
    /* With hardly any overlap, only the spread of its own timings would be left to make it short. */
    int64_t due = discount > AQ_WHOLE_DISCOUNT / 16 ? charged - charged * AQ_SHORTFALL_TOLERANCE_PERCENT / 100 : 0;
    lot->shortfall = aq_max(lot->shortfall + due - worth, -AQ_SHORTFALL);
    lot->untimed = aq_min(lot->untimed, lot->shortfall + AQ_SHORTFALL);
}

int64_t aq_price_of_turn(struct aq_lot *lot, int64_t held) {
    int64_t off = aq_min(held / 4, lot->owed);
    lot->owed -= off;
    return held - off;
}

static void stand_apart(struct aq_lot *lot, struct aq_membership *membership, enum aq_side side, int64_t now) {
    bool to_be_timed = lot->untimed > lot->shortfall / 2;
    bool again = side == AQ_TOGETHER && membership->spell && now - membership->apart_until < AQ_RELAPSE;
    int64_t spell = again ? AQ_LONGEST_SPELL : side == AQ_TOGETHER ? AQ_FIRST_SPELL : membership->spell;
    membership->spell = to_be_timed ? 0 : aq_clamp(spell, AQ_FIRST_SPELL, AQ_LONGEST_SPELL);
    membership->side = to_be_timed ? AQ_ALONE : side + 1;
    membership->discount = 0;
    membership->apart_until = now + (membership->spell ?: AQ_TIMING_SPELL);
    /* It lost about as much again before the overlap showed, and does until its fellows notice. */
    lot->owed = to_be_timed ? 0 : aq_min(lot->shortfall + 3 * AQ_SHORTFALL, 10 * AQ_SHORTFALL);
}

bool aq_judge_lot(struct aq_lot *lot, struct aq_membership *membership, int64_t fellows_at, int64_t now) {
    enum aq_side side = aq_side_of(membership, now);
    bool solo = now - fellows_at > AQ_FELLOWS_WORK;
    if (solo && lot->solo_from) {
        lot->solo_until = now;
    } else {
        /* Fellows go on overlapping until their own next look. */
        lot->solo_from = now + AQ_LEASE;
    }
    bool is_short = !solo && side != AQ_ALONE && lot->shortfall > AQ_SHORTFALL;
    if (is_short) stand_apart(lot, membership, side, now);
    if (is_short || solo) lot->shortfall = lot->untimed = 0;
    return is_short;
}
