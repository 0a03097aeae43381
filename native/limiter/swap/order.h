/* Who may take room on a card, and who must give some back. Every tenant that can swap works this out from the
 * same records, and acts only on its own part.
 *
 * A tenant borrows what it holds above its booking. One that lacks room waits in a line, whose order is the same on
 * all cards, so tenants on several cannot deadlock. The first in line takes room from those that are idle or behind
 * it, and from a busy one whose turn is over. */
#pragma once

#include "os.h"

enum { AQ_MAX_BORROWERS = 256 };
/* Until a tenant has timed its own swaps. */
#define AQ_USUAL_TIME_PER_GIB (30 * AQ_MS)
/* A tenant counts as busy for its patience after its last call. */
#define AQ_LEAST_PATIENCE (3 * AQ_MS)
#define AQ_MOST_PATIENCE (2 * AQ_SECOND)

/* One tenant on one card. Sizes are in bytes, for all of its living processes. */
struct aq_borrower {
    uint64_t id;
    int priority, percent;
    int64_t booked, on_card, on_host, movable;
    int64_t wanted;        /* for allocations that wait */
    int64_t outside;       /* what it has measured on the card beyond all tenants */
    int64_t waiting_since; /* 0 unless it lacks room on one of its cards */
    int64_t whole_since, busy_until, time_per_gib;
    bool displaced; /* it had work when it left the card */
    bool moving;    /* what it holds is changing */
    bool stopped;   /* one of its processes does not answer */
    bool stuck;     /* that, or its work does not end */
};

struct aq_card {
    int64_t spare; /* what is neither booked nor held. A new booking can make it negative */
    size_t count;
    struct aq_borrower all[AQ_MAX_BORROWERS];
};

struct aq_verdict {
    int first; /* who may take room, or -1 */
    int64_t owed[AQ_MAX_BORROWERS];
};

static inline int64_t aq_borrowed(const struct aq_borrower *one) { return aq_max(one->on_card - one->booked, 0); }

void aq_decide(const struct aq_card *card, int64_t now, struct aq_verdict *verdict);
/* How much more the tenant may put on the card now. */
int64_t aq_allowance(const struct aq_card *card, const struct aq_verdict *verdict, size_t index, int64_t now);
/* Whether borrowers hold room that is booked. A single one never does: the rule for room keeps its headroom. */
bool aq_is_overdrawn(const struct aq_card *card);
/* How long a busy tenant keeps the card while others wait. */
int64_t aq_turn_length(const struct aq_card *card, size_t index, int64_t now);
bool aq_is_in_turn(const struct aq_card *card, size_t index, int64_t now);
/* A tenant works for only part of a round, so in its turn it also has the percents of those who wait on the host.
 * Those who are on the card divide them. 0 if that changes nothing. */
int aq_percent_in_turn(const struct aq_card *card, size_t index, int64_t now);

/* How things stand once a tenant has given room. */
struct aq_departure {
    bool missed;      /* it already wants its memory back, after a `pause` in its calls */
    bool taker_waits; /* so that call is no answer to the taker's work */
    int64_t pause, way_back;
};
int64_t aq_time_to_return(const struct aq_borrower *one);
/* A tenant that was made to leave in the middle of its work is allowed pauses, but none longer than leaving and
 * coming back. That ends as soon as a neighbour has waited out a pause and no more work came. */
int64_t aq_patience_after(int64_t patience, const struct aq_departure *departure);
