#include "order.h"

#include <string.h>

#define GIB (1024 * AQ_MIB)
/* A round of turns is this many times as long as its swaps. With the work that each one interrupts, they cost a tenth. */
#define WORK_PER_SWAP 14
#define HANDOVER (20 * AQ_MS)
#define SHORTEST_TURN (100 * AQ_MS)
/* How far each step of priority puts a tenant ahead in the line. It is bounded, so that none starves. */
#define HEAD_START AQ_SECOND
/* In percent, for a tenant that has none of its own. */
#define LEAST_PART 5

static int64_t demand(const struct aq_borrower *one) {
    return aq_max(one->on_card + one->on_host + one->wanted - one->booked, 0);
}

static int64_t need(const struct aq_borrower *one) { return demand(one) - aq_borrowed(one); }
static int64_t returnable(const struct aq_borrower *one) { return aq_min(aq_borrowed(one), one->movable); }
static bool waits(const struct aq_borrower *one) { return one->waiting_since && !one->stopped; }
static bool is_busy(const struct aq_borrower *one, int64_t now) { return now < one->busy_until && !one->on_host; }

static bool contends(const struct aq_borrower *one, int64_t now) {
    return demand(one) && (waits(one) || (is_busy(one, now) && !one->stopped));
}

#define EACH(one, card) for (const struct aq_borrower *one = (card)->all; one < (card)->all + (card)->count; one++)

/* What the tenants that have work lack between them. */
static int64_t overflow(const struct aq_card *card, int64_t now) {
    int64_t bytes = -card->spare;
    EACH(one, card) bytes += (contends(one, now) ? demand(one) : 0) - aq_borrowed(one);
    return aq_max(bytes, 0);
}

static int64_t time_to_move(const struct aq_borrower *one, int64_t bytes) {
    return HANDOVER + (int64_t)((double)bytes / GIB * (double)(one->time_per_gib ?: AQ_USUAL_TIME_PER_GIB));
}

static int64_t swap_time(const struct aq_borrower *one, int64_t lacking) { return time_to_move(one, aq_min(lacking, demand(one))); }

int64_t aq_time_to_return(const struct aq_borrower *one) { return time_to_move(one, one->on_host); }

int64_t aq_patience_after(int64_t patience, const struct aq_departure *departure) {
    int64_t round_trip = 2 * departure->way_back;
    if (!departure->missed || departure->pause > aq_max(round_trip, patience)) return AQ_LEAST_PATIENCE;
    if (!departure->taker_waits) return patience;
    return aq_min(aq_max(patience, aq_clamp(2 * departure->pause, departure->way_back, round_trip)), AQ_MOST_PATIENCE);
}

/* Lower priorities have just their percents. The highest divides the rest, as equals divide the GPU's time. */
static double part_of_round(const struct aq_card *card, const struct aq_borrower *holder, int64_t now) {
    int top = holder->priority, lower = 0, named = 0, unnamed = 0;
    EACH(one, card) if (contends(one, now) && one->priority > top) top = one->priority;
    if (holder->priority < top) return (holder->percent ?: LEAST_PART) / 100.0;
    EACH(one, card) {
        if (one != holder && !contends(one, now)) continue;
        if (one->priority < top)
            lower += one->percent ?: LEAST_PART;
        else
            named += one->percent, unnamed += !one->percent;
    }
    double rest = (double)aq_max(100 - lower, LEAST_PART);
    double each_unnamed = unnamed ? (double)aq_max((int64_t)(rest - named) / unnamed, LEAST_PART) : 0;
    return rest / 100 * (holder->percent ?: each_unnamed) / (named + unnamed * each_unnamed);
}

static int64_t shortest_turn(const struct aq_card *card, const struct aq_borrower *holder, int64_t now) {
    return aq_max(swap_time(holder, overflow(card, now)), SHORTEST_TURN);
}

int64_t aq_turn_length(const struct aq_card *card, size_t index, int64_t now) {
    const struct aq_borrower *holder = &card->all[index];
    int64_t lacking = overflow(card, now), swaps = 0;
    EACH(one, card) if (one == holder || contends(one, now)) swaps += swap_time(one, lacking);
    int64_t part = (int64_t)(part_of_round(card, holder, now) * WORK_PER_SWAP * (double)swaps);
    return aq_max(part, shortest_turn(card, holder, now));
}

bool aq_is_in_turn(const struct aq_card *card, size_t index, int64_t now) {
    const struct aq_borrower *one = &card->all[index];
    return !one->on_host && aq_borrowed(one) && now < one->whole_since + aq_turn_length(card, index, now);
}

int aq_percent_in_turn(const struct aq_card *card, size_t index, int64_t now) {
    const struct aq_borrower *holder = &card->all[index];
    if (!holder->percent || holder->on_host || !aq_borrowed(holder)) return 0;
    int here = holder->percent, away = 0;
    EACH(one, card) if (one != holder && contends(one, now)) *(one->on_host ? &away : &here) += one->percent;
    return away ? (int)aq_min(holder->percent * (here + away) / here, 100) : 0;
}

/* A tenant that grows during its turn goes first. */
static int64_t place_in_line(const struct aq_card *card, size_t index, int64_t now) {
    const struct aq_borrower *one = &card->all[index];
    if (!waits(one)) return INT64_MAX;
    if (one->wanted && aq_is_in_turn(card, index, now)) return INT64_MIN / 2;
    return one->waiting_since - (one->displaced ? 0 : one->priority * HEAD_START);
}

struct line {
    const struct aq_card *card;
    int64_t now, places[AQ_MAX_BORROWERS];
};

static bool is_before(const struct line *line, size_t a, size_t b) {
    if (line->places[a] != line->places[b]) return line->places[a] < line->places[b];
    return line->card->all[a].id < line->card->all[b].id;
}

/* One that is ahead and lacks nothing here keeps what it has, for it is waiting on another card. */
static int64_t available_to(const struct line *line, size_t giver, int taker) {
    const struct aq_borrower *one = &line->card->all[giver];
    if (one->stuck || (int)giver == taker) return 0;
    if (taker >= 0 && waits(one) && !need(one) && is_before(line, giver, (size_t)taker)) return 0;
    return returnable(one);
}

/* With all others off the card it has the headroom, whatever programs outside any tenant have taken. */
static bool can_be_served(const struct line *line, size_t taker) {
    int64_t room = line->card->spare, withheld = 0;
    for (size_t giver = 0; giver < line->card->count; giver++) {
        int64_t available = available_to(line, giver, (int)taker);
        room += available;
        if (giver != taker) withheld += returnable(&line->card->all[giver]) - available;
    }
    return !withheld || room >= need(&line->card->all[taker]);
}

static int first_in_line(const struct line *line) {
    int first = -1;
    for (size_t index = 0; index < line->card->count; index++) {
        const struct aq_borrower *one = &line->card->all[index];
        if (!waits(one) || !need(one) || (first >= 0 && !is_before(line, index, (size_t)first))) continue;
        if (can_be_served(line, index)) first = (int)index;
    }
    return first;
}

enum occupation { IDLE, WAITING, BUSY };

static enum occupation occupation_of(const struct aq_borrower *one, int64_t now) {
    return waits(one) ? WAITING : is_busy(one, now) ? BUSY : IDLE;
}

static bool gives_before(const struct line *line, size_t a, size_t b) {
    const struct aq_borrower *one = &line->card->all[a], *other = &line->card->all[b];
    enum occupation occupation = occupation_of(one, line->now), others = occupation_of(other, line->now);
    if (occupation != others) return occupation < others;
    if (occupation == WAITING) return is_before(line, b, a);
    if (one->priority != other->priority) return one->priority < other->priority;
    int64_t ahead = occupation == IDLE ? other->busy_until - one->busy_until : other->whole_since - one->whole_since;
    return ahead ? ahead > 0 : one->id < other->id;
}

/* A higher priority that has just woken up ends a turn early. One that has had its own turn does not. */
static bool must_yield(const struct aq_card *card, size_t index, const struct aq_borrower *taker, int64_t now) {
    const struct aq_borrower *holder = &card->all[index];
    bool urgent = taker->priority > holder->priority && !taker->displaced;
    return now >= holder->whole_since + (urgent ? shortest_turn(card, holder, now) : aq_turn_length(card, index, now));
}

/* With no `taker` it is for a booking, which waits for nobody's turn. */
static void collect(const struct line *line, int taker, int64_t lacking, int64_t *owed) {
    const struct aq_card *card = line->card;
    int64_t offers[AQ_MAX_BORROWERS], offered = 0;
    bool withheld = false;
    for (size_t index = 0; index < card->count; index++) {
        offers[index] = available_to(line, index, taker);
        bool busy = occupation_of(&card->all[index], line->now) == BUSY;
        if (offers[index] && busy && taker >= 0 && !must_yield(card, index, &card->all[taker], line->now))
            offers[index] = 0, withheld = true;
        offered += offers[index];
    }
    while (lacking > 0) {
        int next = -1;
        for (size_t index = 0; index < card->count; index++)
            if (offers[index] && (next < 0 || gives_before(line, index, (size_t)next))) next = (int)index;
        if (next < 0) return;
        /* Nobody stops working for a tenant that would still have to wait. */
        if (withheld && offered < lacking && occupation_of(&card->all[next], line->now) == BUSY) return;
        owed[next] = aq_min(offers[next], lacking);
        lacking -= offers[next];
        offered -= offers[next];
        offers[next] = 0;
    }
}

static size_t count_borrowing(const struct aq_card *card) {
    size_t count = 0;
    EACH(one, card) count += returnable(one) > 0;
    return count;
}

bool aq_is_overdrawn(const struct aq_card *card) { return card->spare < 0 && count_borrowing(card) > 1; }

void aq_decide(const struct aq_card *card, int64_t now, struct aq_verdict *verdict) {
    struct line line = {.card = card, .now = now};
    for (size_t index = 0; index < card->count; index++) line.places[index] = place_in_line(card, index, now);
    memset(verdict->owed, 0, card->count * sizeof *verdict->owed);
    int first = verdict->first = first_in_line(&line);
    if (aq_is_overdrawn(card))
        collect(&line, -1, -card->spare, verdict->owed);
    else if (first >= 0)
        collect(&line, first, need(&card->all[first]) - card->spare, verdict->owed);
}

int64_t aq_allowance(const struct aq_card *card, const struct aq_verdict *verdict, size_t index, int64_t now) {
    const struct aq_borrower *one = &card->all[index];
    int64_t unused_booking = aq_max(one->booked - one->on_card, 0);
    if (verdict->first >= 0 && verdict->first != (int)index && !aq_is_in_turn(card, index, now)) return unused_booking;
    bool alone = count_borrowing(card) == (returnable(one) > 0);
    return alone ? INT64_MAX / 2 : unused_booking + aq_max(card->spare, 0);
}
