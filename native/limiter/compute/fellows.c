#include "fellows.h"

#include <unistd.h>

static bool read_timeline(int fd, int64_t first_span, uint64_t words[AQ_TALLY_WORDS]) {
    for (int64_t done = 0, count; done < AQ_TALLY_WORDS; done += count) {
        int64_t index = (first_span + done) % AQ_TIMELINE_WORDS;
        count = aq_min(AQ_TALLY_WORDS - done, AQ_TIMELINE_WORDS - index);
        ssize_t size = count * (ssize_t)sizeof *words;
        if (pread(fd, words + done, (size_t)size, (off_t)offsetof(struct aq_record, timeline[index])) != size) return false;
    }
    return true;
}

static void divide_time(struct aq_gpu *gpu, const struct aq_neighbour *const *party, size_t count, int64_t now) {
    int booked = gpu->percent, without_percent = !gpu->percent, discount = 0;
    for (size_t i = 0; i < count; i++) {
        booked += party[i]->percent;
        without_percent += !party[i]->percent;
    }
    struct aq_tally tally;
    uint64_t words[AQ_TALLY_WORDS];
    aq_begin_tally(&tally, now);
    for (size_t i = 0; i < count; i++)
        if (read_timeline(party[i]->fd, tally.first_span, words))
            aq_tally_fellow(&tally, words, aq_weight_among(party[i]->percent, booked, without_percent));
    if (count && read_timeline(gpu->file.fd, tally.first_span, words))
        discount = aq_discount_of(&tally, words, aq_weight_among(gpu->percent, booked, without_percent));
    if (discount >= 0) gpu->file.record->membership.discount = (uint32_t)discount;
}

/* Only the thread that scans changes the list, so it reads it here without the lock. */
struct aq_fellows aq_look_at_fellows(struct aq_gate *gate, int64_t now) {
    struct aq_gpu *gpu = gate->gpu;
    struct aq_fellows fellows = {0};
    if (!gpu->group) return fellows;
    const struct aq_neighbour *party[AQ_MAX_NEIGHBOURS], *all = gate->neighbours.all;
    uint64_t own = aq_party_of(&gpu->file.record->membership, gpu->priority, now);
    size_t count = 0;
    for (const struct aq_neighbour *other = all; other < all + gate->neighbours.count; other++) {
        if (!other->present || other->group != gpu->group) continue;
        fellows.crowded |= now - other->launched_at < AQ_SECOND;
        if (!own || other->party != own) continue;
        fellows.launched_at = aq_max(fellows.launched_at, aq_min(other->launched_at, now));
        if (now - other->launched_at < AQ_SECOND) party[count++] = other;
    }
    if (now - gpu->file.record->launched_at < AQ_SECOND) divide_time(gpu, party, count, now);
    return fellows;
}

void aq_credit_member(struct aq_gate *gate, const struct aq_segment *segment, int64_t elapsed, int64_t charged, int64_t now) {
    struct aq_cost *first = aq_find_cost(&gate->costs, aq_key_of(segment->work));
    if (first && segment->launches == 1) aq_note_solo_time(&gate->lot, first, elapsed, now);
    int64_t worth = segment->worth + (first ? aq_worth_of(&gate->lot, first) : 0);
    aq_note_served(&gate->lot, (int)gate->gpu->file.record->membership.discount, charged, worth);
}
