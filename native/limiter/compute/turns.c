#include "turns.h"

#include "grant.h"
#include "table.h"
#include "tuning.h"

#define VIRTUAL_BITS 48
#define VIRTUAL_MASK (((uint64_t)1 << VIRTUAL_BITS) - 1)

static uint64_t check_of(uint64_t virtual_time) { return (aq_mix(virtual_time + 1) | 1) << VIRTUAL_BITS; }

uint64_t aq_seal(uint64_t virtual_time) {
    virtual_time &= VIRTUAL_MASK;
    return virtual_time | check_of(virtual_time);
}

bool aq_unseal(uint64_t sealed, uint64_t *virtual_time) {
    *virtual_time = sealed & VIRTUAL_MASK;
    return sealed == aq_seal(sealed);
}

bool aq_read_claim(const struct aq_record_head *head, uint64_t id, int64_t now, struct aq_claim *claim) {
    uint32_t percent = head->percent, priority = head->priority;
    *claim = (struct aq_claim){.id = id};
    if (head->magic != AQ_RECORD_MAGIC || head->version != AQ_RECORD_VERSION) return false;
    if (percent > 100 || priority < AQ_PRIORITY_LOW || priority > AQ_PRIORITY_HIGH) return false;
    claim->percent = (int)percent;
    claim->priority = (int)priority;
    claim->light = head->light == 1;
    claim->parked = head->parked == 1;
    claim->active_at = aq_clamp(head->active_at, 0, now);
    claim->has_virtual_time = aq_unseal(head->virtual_time, &claim->virtual_time);
    for (int lease = 0; lease < AQ_LEASES && claim->has_virtual_time; lease++) {
        /* The owner may have renewed after we read the clock, hence the margin. */
        int64_t until = head->leases[lease];
        if (until > now && until <= now + AQ_LEASE + AQ_LEASE / 2) claim->leases[lease] = until;
    }
    return true;
}

static bool is_moving(const struct aq_claim *claim) { return claim->leases[AQ_RUNNING] && !claim->parked; }

void aq_read_tail(struct aq_claim *claim, const struct aq_claim_tail *tail, int64_t now) {
    int64_t served_until = tail->floor_served_until;
    claim->brief = tail->brief == 1;
    claim->checking = claim->brief && tail->checking == 1;
    if (claim->percent) claim->percent = (int)aq_clamp(tail->percent_in_turn, claim->percent, 100);
    claim->served_until = served_until;
    claim->knows_floors = served_until > 0;
    if (!claim->knows_floors || !claim->percent || !aq_contends(claim)) return;
    claim->arrears = aq_clamp(now - served_until, 0, AQ_LONGEST_ARREARS);
    /* One that has the GPU keeps it for a quantum, or the two would trade it at every kernel. */
    if (is_moving(claim)) claim->arrears += aq_min(AQ_QUANTUM * 100 / claim->percent, AQ_ARREARS_BEFORE_LOW / 2);
}

int64_t aq_after_serving(int64_t served_until, int percent, int64_t held, int64_t idle, int64_t now) {
    /* Floors that add up to everything still leave a little for a higher priority that booked nothing. */
    int64_t served = percent ? held * (100 + AQ_LEAST_LEFT_OVER) / percent : AQ_LONGEST_ARREARS;
    return aq_min(aq_clamp(served_until, now - AQ_LONGEST_ARREARS, now) + served + idle, now);
}

/* Even for a priority, and odd for arrears that go before one. */
static int rank_of(const struct aq_claim *claim) {
    int before = claim->arrears > AQ_ARREARS_BEFORE_HIGH     ? AQ_PRIORITY_HIGH
                 : claim->arrears > AQ_ARREARS_BEFORE_NORMAL ? AQ_PRIORITY_NORMAL
                 : claim->arrears > AQ_ARREARS_BEFORE_LOW    ? AQ_PRIORITY_LOW
                                                             : 0;
    return before && before >= claim->priority ? 2 * before + 1 : 2 * claim->priority;
}

bool aq_is_on_floor(const struct aq_claim *claim) { return rank_of(claim) % 2; }

static bool outranks(const struct aq_claim *a, const struct aq_claim *b) {
    if (rank_of(a) != rank_of(b) || !aq_is_on_floor(a)) return rank_of(a) > rank_of(b);
    return a->arrears != b->arrears ? a->arrears > b->arrears : a->id < b->id;
}

int aq_whom_to_yield_to(const struct aq_claim *self, const struct aq_claim *others, size_t count) {
    int draining = -1;
    for (int i = 0; i < (int)count; i++) {
        const struct aq_claim *other = &others[i];
        if (aq_contends(other) && outranks(other, self)) return i;
        /* A floor is served after the work that higher priorities have queued, which has no doors. */
        if (other->priority > self->priority && other->knows_floors && is_moving(other)) draining = i;
    }
    return aq_is_on_floor(self) && !is_moving(self) ? draining : -1;
}

int64_t aq_lead(uint64_t a, uint64_t b) { return (int64_t)((a - b) << (64 - VIRTUAL_BITS)) >> (64 - VIRTUAL_BITS); }

static bool goes_before(const struct aq_claim *a, const struct aq_claim *b) {
    int64_t difference = aq_lead(a->virtual_time, b->virtual_time);
    return difference ? difference < 0 : a->id < b->id;
}

static bool is_rival(const struct aq_claim *self, const struct aq_claim *other) {
    return other->priority == self->priority && aq_contends(other);
}

double aq_weight_among(int percent, int booked, int without_percent) {
    return percent ?: (double)aq_max(100 - booked, AQ_LEAST_LEFT_OVER) / without_percent;
}

/* The weight of `whose` while `self` and the busy ones among `others` compete. */
static double weight(const struct aq_claim *whose, const struct aq_claim *self, const struct aq_claim *others,
                     size_t count) {
    if (whose->percent) return whose->percent;
    int booked = self->percent, without_percent = !self->percent;
    for (const struct aq_claim *other = others; other < others + count; other++) {
        /* A lower priority's floor comes out of the time that nobody has booked. */
        bool takes_floor = other->priority < self->priority && aq_is_on_floor(other);
        if (!is_rival(self, other) && !other->leases[AQ_OVERRUNNING] && other != whose && !takes_floor) continue;
        booked += other->percent;
        without_percent += !other->percent;
    }
    return aq_weight_among(0, booked, without_percent);
}

/* At a weight of 100, virtual time counts microseconds. */
static int64_t as_virtual(int64_t duration, double at_weight) { return (int64_t)((double)duration / 10 / at_weight + 0.5); }

static bool leads_by(int64_t work, const struct aq_claim *whose, const struct aq_claim *of, double at_weight) {
    return aq_lead(whose->virtual_time, of->virtual_time) > as_virtual(work, at_weight);
}

int aq_whom_to_wait_for(const struct aq_claim *self, const struct aq_claim *others, size_t count) {
    int first_waiting = -1, running = aq_whom_to_yield_to(self, others, count);
    if (running >= 0 || aq_is_on_floor(self)) return running;
    for (int i = 0; i < (int)count; i++) {
        const struct aq_claim *other = &others[i];
        if (!is_rival(self, other) || self->light || other->light) continue;
        if (self->brief && other->brief) {
            if (other->checking && (!self->checking || other->id < self->id)) return i;
            if (!self->checking && leads_by(AQ_BRIEF_LEAD, self, other, weight(self, self, others, count))) return i;
            continue;
        }
        /* Two can start at the same instant. The one that should have gone second gives way. */
        if (other->leases[AQ_RUNNING] && (!self->leases[AQ_RUNNING] || goes_before(other, self))) running = i;
        if (!other->leases[AQ_RUNNING] && (first_waiting < 0 || goes_before(other, &others[first_waiting])))
            first_waiting = i;
    }
    /* A check goes out of turn, since whoever is next may be waiting for a brief tenant that waits for the check. */
    if (running >= 0 || first_waiting < 0 || self->checking) return running;
    const struct aq_claim *next = &others[first_waiting];
    if (!self->leases[AQ_RUNNING]) return goes_before(next, self) ? first_waiting : -1;
    int64_t quantum = as_virtual(AQ_QUANTUM, weight(self, self, others, count));
    return aq_lead(self->virtual_time, next->virtual_time) > quantum ? first_waiting : -1;
}

int64_t aq_patience_with(const struct aq_claim *self, const struct aq_claim *blocker, int64_t now) {
    /* Arrears are worked off without a word. */
    if (aq_is_on_floor(blocker)) return 2 * AQ_DOORMAN_NAP;
    /* Ours grow without one too, and the tenant that makes way for them need not be the one that we watch. */
    if (aq_is_on_floor(self)) return AQ_KEEPER_NAP;
    /* A brief tenant keeps running, and so says nothing when it has caught up or ended its check. */
    if (self->brief && blocker->brief && blocker->priority == self->priority) return AQ_KEEPER_NAP;
    /* A waiting party's turn may be taken, and ended, by members other than the one that we watch. */
    if (blocker->party && !blocker->leases[AQ_RUNNING]) return AQ_KEEPER_NAP;
    return aq_max(blocker->leases[AQ_RUNNING], blocker->leases[AQ_WAITING]) - now + 1;
}

bool aq_needs_polling(const struct aq_claim *higher, bool watching, int64_t now) {
    /* One that has work is waiting for a floor to be served. Of a party we watch only one member. */
    return now - higher->active_at < AQ_SECOND && (aq_contends(higher) || higher->party || !watching);
}

bool aq_all_are_brief(const struct aq_claim *self, const struct aq_claim *others, size_t count, int64_t now) {
    for (const struct aq_claim *other = others; other < others + count; other++)
        if (other->priority == self->priority && now - other->active_at < AQ_LEASE && !other->brief) return false;
    return self->brief;
}

bool aq_has_cause_to_check(const struct aq_claim *self, const struct aq_claim *others, size_t count) {
    for (const struct aq_claim *other = others; self->brief && other < others + count; other++) {
        if (!is_rival(self, other) || !other->brief) continue;
        const struct aq_claim *behind = goes_before(self, other) ? self : other, *ahead = behind == self ? other : self;
        if (leads_by(AQ_LEAD_IN_DOUBT, ahead, behind, weight(ahead, self, others, count))) return true;
    }
    return false;
}

struct aq_fair_part aq_fair_part_of(const struct aq_claim *self, const struct aq_claim *others, size_t count) {
    double own = weight(self, self, others, count), total = own;
    struct aq_fair_part part = {0};
    for (const struct aq_claim *other = others; other < others + count; other++) {
        if (!is_rival(self, other)) continue;
        total += weight(other, self, others, count);
        part.among_turns |= !other->light;
    }
    if (total > own) part.percent = (int)aq_clamp((int64_t)(100 * own / total + 0.5), 1, 99);
    return part;
}

int64_t aq_cost_of_switches(struct aq_fair_part part, int cap, int64_t launching) {
    /* What its own cap leaves of the part pays first. */
    int64_t percent = part.among_turns ? aq_max(AQ_SWITCHING_PERCENT - (part.percent - cap), 0) : 0;
    /* Any more has added up while it had no neighbour. */
    return aq_min(launching, AQ_LEASE) * percent / 100;
}

uint64_t aq_after_holding(const struct aq_claim *self, const struct aq_claim *others, size_t count, int64_t held) {
    double own = weight(self, self, others, count), theirs = 0;
    const struct aq_claim *last = NULL;
    for (const struct aq_claim *other = others; other < others + count; other++) {
        if (!is_rival(self, other) || other->light) continue;
        theirs += weight(other, self, others, count);
        if (!last || goes_before(other, last)) last = other;
    }
    int64_t charge = as_virtual(held, own);
    if (!last) return self->virtual_time + (uint64_t)charge;

    int64_t ahead = aq_lead(self->virtual_time, last->virtual_time);
    /* Time slices are never quite even, and making up a small difference would delay a request now and then. */
    if (self->brief && last->brief && ahead > as_virtual(AQ_BRIEF_LEAD / 2, own)) charge -= charge * AQ_BRIEF_TOLERANCE_PERCENT / 100;
    int64_t furthest = aq_max(as_virtual(AQ_LONGEST_DEBT, theirs), as_virtual(2 * AQ_QUANTUM, own));
    charge = aq_clamp(furthest - ahead, 0, charge);
    /* Stalled work may need the very launch that waits, whose turn would never come if we kept paying. */
    if (self->leases[AQ_WAITING] && !self->leases[AQ_RUNNING]) charge = 0;
    /* However long we share by time slices, the others owe us one turn for it at most. */
    if (self->leases[AQ_OVERRUNNING]) charge = aq_max(charge, -ahead - as_virtual(AQ_LONGEST_EXCLUSIVE, own));
    return self->virtual_time + (uint64_t)charge;
}

/* The rival that is furthest behind, or else whoever ran last, if that was after us. */
static const struct aq_claim *pace_setter(const struct aq_claim *self, const struct aq_claim *others, size_t count) {
    const struct aq_claim *rival = NULL, *latest = NULL;
    for (const struct aq_claim *other = others; other < others + count; other++) {
        if (other->priority != self->priority || !other->has_virtual_time || other->light) continue;
        if (aq_contends(other) && (!rival || goes_before(other, rival))) rival = other;
        if (!latest || other->active_at > latest->active_at) latest = other;
    }
    if (rival) return rival;
    return latest && (latest->active_at > self->active_at || !self->has_virtual_time) ? latest : NULL;
}

uint64_t aq_on_waking(const struct aq_claim *self, const struct aq_claim *others, size_t count, int64_t now) {
    const struct aq_claim *setter = pace_setter(self, others, count);
    if (!setter) return self->has_virtual_time ? self->virtual_time : 0;
    if (!self->has_virtual_time || self->light) return setter->virtual_time;
    /* Starting a quantum behind lets a tenant that wakes go next, without waiting out the holder's turn. */
    double setter_weight = weight(setter, self, others, count);
    uint64_t target = setter->virtual_time - (uint64_t)as_virtual(AQ_QUANTUM, setter_weight) - 1;

    /* A short break, such as one between training steps, forfeits only what the others gained in it. */
    int64_t idle = now - self->active_at, behind = aq_max(aq_lead(target, self->virtual_time), 0);
    if (idle < AQ_LEASE) behind = aq_min(behind, as_virtual(idle, setter_weight));
    return self->virtual_time + (uint64_t)behind;
}
