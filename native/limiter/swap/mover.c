#include "mover.h"

#include <stdlib.h>

#include "blocks.h"
#include "compute/tuning.h"
#include "host.h"
#include "latch.h"
#include "loans.h"
#include "memory/absences.h"
#include "memory/ledger.h"
#include "moves.h"
#include "process.h"
#include "room.h"

#define GIB (1024 * AQ_MIB)
/* A process that is silent for this long counts as stopped, and its neighbours turn to others. */
#define HEARTBEAT AQ_SECOND
#define MOVING_HEARTBEAT (5 * AQ_SECOND) /* a host that is short of memory can take long over one piece */
/* Between looks: while nobody waits, while someone does, and while memory is on its way to us. */
#define QUIET_NAP (50 * AQ_MS)
#define CONTENDED_NAP (4 * AQ_MS)
#define EAGER_NAP (300 * AQ_US)
/* A drain is given up after this long, and has twice as long each time. Calls are never held for more than the second. */
#define FIRST_DRAIN (500 * AQ_MS)
#define LONGEST_HOLD (8 * AQ_SECOND)
#define LONGEST_DRAIN (600 * AQ_SECOND)
#define BEFORE_STEPPING (20 * AQ_MS)

/* Each GPU of the grant, also those that this process does not see. */
static struct card {
    struct aq_gpu *gpu;
    bool used; /* it is among aq_devices */
    struct aq_survey survey;
    struct aq_verdict verdict;
    int64_t credit; /* time spent waiting, which the cap still owes */
} *cards;
static size_t card_count;
#define EACH(card) for (struct card *card = cards; card < cards + card_count; card++)

/* The whole tenant, at one look. */
struct view {
    int64_t now;
    bool away, wants, held;  /* memory is on the host; an allocation waits; a call stands at a latch */
    bool owes, contended;    /* it has to give room back; someone on its cards waits */
    bool others_wait;        /* and that is not only itself */
    bool speaks, is_member;  /* this is the first of its processes, or one of them at all */
    unsigned states;         /* a bit for each state that another of its processes is in */
};

static pthread_mutex_t running = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool stopped;
static enum aq_member_state state = AQ_OPEN;
static int64_t patience = AQ_LEAST_PATIENCE, drain_bound = FIRST_DRAIN, started_at, shut_at, draining_since, step_at;
static int64_t published_at; /* decisions are made as of then, so that a slow look does not make a busy tenant idle */
static int64_t worked_until; /* its last call before the last drain ended */
static bool came_from_host, has_just_given, failed;

static struct aq_swap_claim *claim_of(const struct card *card) { return &card->gpu->file.record->swap; }
static struct aq_borrower *self_on(struct card *card) { return &card->survey.card.all[0]; }

static void publish(void) {
    int64_t now = published_at = aq_now();
    struct aq_activity activity = aq_activity();
    int64_t busy_until = (activity.at_work || activity.held ? now : activity.last_call) + patience;
    EACH(card) {
        struct aq_member *member = aq_own_member(&card->gpu->file);
        _Atomic int64_t *shown = &claim_of(card)->busy_until;
        if (*shown < busy_until || *shown > now + AQ_MOST_PATIENCE) *shown = busy_until;
        if (!member) continue;
        /* One that has failed would block the line for good. */
        member->alive_until = failed ? 0 : now + (state == AQ_MOVING ? MOVING_HEARTBEAT : HEARTBEAT);
        aq_show_wanted(card->gpu);
        member->waits = activity.held;
        member->state = state;
    }
}

static void become(enum aq_member_state next) {
    if (next == AQ_DRAINING && state != next) draining_since = aq_now();
    state = next;
    publish();
}

static struct view look_at_tenant(void) {
    struct view view = {.now = aq_now()};
    bool has_speaker = false;
    EACH(card) {
        struct aq_record_file *file = &card->gpu->file;
        const struct aq_record *record = file->record;
        for (size_t index = 0; index < aq_slots_used(record) && index < AQ_MEMBERS; index++) {
            const struct aq_member *member = &record->members[index];
            bool own = member == aq_own_member(file);
            if (!member->state || !(own || aq_locked_by_another(file->fd, AQ_FIRST_SLOT_LOCK + (int64_t)index, 1))) continue;
            if (!own) view.states |= 1u << member->state; /* before the next, which a process changes first */
            view.away |= member->on_host > 0;
            view.wants |= member->wanted_mib > 0;
            view.held |= member->waits;
            view.is_member |= own;
            if (!has_speaker && (own || member->alive_until > view.now)) has_speaker = true, view.speaks = own;
        }
    }
    view.away |= view.states >> AQ_MOVING & 1;
    return view;
}

static bool has_arrivals(void) {
    EACH(card) if (card->used && aq_has_arrivals(card->gpu)) return true;
    return false;
}

/* Takes the tenant into the line or out of it, at the same moment on all its cards. */
static void speak(const struct view *view) {
    int64_t since = claim_of(cards)->waiting_since;
    if (since < started_at && !view->states) since = 0; /* left by a process that has ended */
    bool away = view->away || has_arrivals(), waits = view->wants || (away && (view->held || since));
    came_from_host |= away;
    bool in_turn = false;
    EACH(card) in_turn |= since && !waits && card->survey.card.count && aq_is_in_turn(&card->survey.card, 0, view->now);
    EACH(card) {
        struct aq_swap_claim *claim = claim_of(card);
        if (since && !waits) {
            if (came_from_host || !in_turn) claim->whole_since = view->now;
            claim->busy_until = view->now + patience;
            claim->time_waited += card->credit = aq_clamp(view->now - since, 0, LONGEST_DRAIN);
            claim->swaps += came_from_host;
            claim->displaced = false;
        }
        claim->waiting_since = waits ? aq_min(since ?: view->now, view->now) : 0;
    }
    if (!waits) came_from_host = away;
}

static void look_at_cards(struct view *view) {
    EACH(card) {
        struct aq_gpu *gpu = card->gpu;
        bool waits = claim_of(card)->waiting_since;
        card->survey.card.count = 0;
        if (!waits && aq_tenant_held(gpu->file.record) <= claim_of(card)->booked) continue;
        aq_survey_card(gpu, waits, &card->survey);
        aq_decide(&card->survey.card, published_at, &card->verdict);
        view->owes |= card->verdict.owed[0] > 0;
        for (size_t index = 0; index < card->survey.card.count; index++) {
            bool in_line = card->survey.card.all[index].waiting_since > 0;
            view->contended |= in_line;
            view->others_wait |= in_line && index > 0;
        }
    }
}

/* This process's part of something that the whole tenant has to move. */
static int64_t own_part(int64_t bytes, int64_t own, int64_t tenants) {
    return own >= tenants ? bytes : (int64_t)((double)bytes * (double)own / (double)tenants) + (own > 0);
}

/* A tenant that is the only one to swap here always has its headroom. */
static void prepare_host_memory(struct card *card) {
    const struct aq_ledger *ledger = &card->gpu->ledger;
    const struct aq_borrower *self = self_on(card);
    int64_t bytes = 0;
    if (card->survey.card.count > 1) {
        int64_t above = aq_clamp(self->on_card + self->on_host - self->booked, 0, self->movable + self->on_host);
        bytes = own_part(above, ledger->movable + ledger->on_host, self->movable + self->on_host);
    }
    aq_expect_on_host(card->gpu, aq_max(bytes, ledger->on_host));
}

/* A cap holds over a whole round of turns, so what a tenant has earned while it waited is paid out as it works. */
static void pay_out_credit(struct card *card, int64_t now) {
    struct aq_record *record = card->gpu->file.record;
    int cap = (int)aq_min(record->cap, 100);
    if (!cap || !card->credit) return;
    int64_t enough = now - AQ_CREDIT_WINDOW * aq_min(cap, 100 - cap) / cap / 2;
    int64_t paid_out = aq_clamp(record->paid_until - enough, 0, card->credit);
    record->paid_until -= paid_out;
    card->credit -= paid_out;
}

static void declare_stuck(int64_t until) {
    EACH(card) claim_of(card)->stuck_until = until;
}

/* A process shows its next state before it looks at its siblings', so one never goes on while another leaves. */
static bool try_to_become(enum aq_member_state next) {
    enum aq_member_state before = state;
    become(next);
    struct view view = look_at_tenant();
    bool clear = next == AQ_MOVING ? !(view.states & (1u << AQ_OPEN | 1u << AQ_DRAINING)) : !view.away;
    if (!clear) become(before);
    return clear;
}

static void wake_siblings(const struct view *view) {
    if (view->states) EACH(card) aq_announce_change(&claim_of(card)->changes);
}

/* After the tenant has given room. */
static void learn_patience(const struct view *view) {
    struct aq_activity activity = aq_activity();
    struct aq_departure departure = {
        .missed = activity.held, .taker_waits = view->others_wait, .pause = activity.first_held_at - worked_until};
    EACH(card) if (card->survey.card.count) departure.way_back += aq_time_to_return(self_on(card));
    patience = aq_patience_after(patience, &departure);
    has_just_given = false;
}

/* A short move says little about the bus, and counts for as much. */
static void learn_pace(struct aq_swap_claim *claim, int64_t moved, int64_t took) {
    double weight = (double)moved / (double)(moved + GIB), time_per_gib = (double)took * GIB / (double)moved;
    double known = (double)(claim->time_per_gib > 0 ? claim->time_per_gib : AQ_USUAL_TIME_PER_GIB);
    claim->time_per_gib = (int64_t)(known + (time_per_gib - known) * weight);
}

static bool give_back(struct card *card) {
    if (!card->used || !card->survey.card.count || !card->verdict.owed[0] || !card->gpu->ledger.movable) return false;
    struct aq_swap_claim *claim = claim_of(card);
    int64_t bytes = own_part(card->verdict.owed[0], card->gpu->ledger.movable, self_on(card)->movable), began = aq_now();
    int64_t stock = aq_host_stock(card->gpu);
    if (card->verdict.first > 0) aq_ring_neighbour(card->gpu, card->survey.names[card->verdict.first]);
    pthread_mutex_lock(&aq_blocks_lock);
    int64_t moved = aq_move_out(card->gpu, bytes, publish);
    pthread_mutex_unlock(&aq_blocks_lock);
    if (!moved) return declare_stuck(aq_now() + HEARTBEAT), false;
    claim->bytes_out += moved;
    /* Pinning happens once, and would make the next turns many times too long. */
    if (aq_host_stock(card->gpu) <= stock) learn_pace(claim, moved, aq_now() - began);
    return has_just_given = true;
}

static void fail(CUresult status) {
    if (!failed) aq_notice("GPU memory cannot be brought back from the host, because the driver gave error %d", status);
    failed = true;
    aq_fail_latch(status);
}

static bool take_back(struct card *card) {
    struct aq_gpu *gpu = card->gpu;
    if (!card->used || !card->survey.card.count || !gpu->ledger.on_host || card->verdict.owed[0] || failed) return false;
    if (claim_of(card)->honoured < gpu->booked && aq_is_overdrawn(&card->survey.card)) return false;
    int64_t room = aq_allowance(&card->survey.card, &card->verdict, 0, card->survey.taken_at), moved = 0;
    if (room <= 0) return false;
    become(AQ_MOVING);
    pthread_mutex_lock(&aq_blocks_lock);
    CUresult status = aq_move_in(gpu, room, &moved, publish);
    if (!gpu->ledger.on_host) status = aq_finish_arrivals(gpu) ?: status;
    pthread_mutex_unlock(&aq_blocks_lock);
    claim_of(card)->bytes_in += moved;
    if (status) fail(status);
    become(AQ_DRAINED);
    return moved;
}

static CUresult finish_arrivals(void) {
    CUresult status = CUDA_SUCCESS;
    pthread_mutex_lock(&aq_blocks_lock);
    EACH(card) if (card->used) status = aq_finish_arrivals(card->gpu) ?: status;
    pthread_mutex_unlock(&aq_blocks_lock);
    return status;
}

/* Gives up a drain that takes too long, since its work may be waiting for a call that we hold. */
static void watch_drain(const struct view *view) {
    bool too_long = view->now - shut_at > drain_bound;
    too_long |= view->held && view->now - aq_max(shut_at, aq_activity().first_held_at) > LONGEST_HOLD;
    if (!view->owes || (!too_long && aq_can_drain())) return;
    declare_stuck(view->now + (too_long ? 2 * aq_min(drain_bound, LONGEST_HOLD) : QUIET_NAP));
    if (too_long) drain_bound = aq_min(2 * drain_bound, LONGEST_DRAIN);
    shut_at = view->now;
}

/* Ranks meet inside kernels. One that has drained while another cannot is behind, and catches up a call at a time. */
static void step_towards_siblings(const struct view *view) {
    if (!(view->states >> AQ_DRAINING & 1) || view->now < step_at || !aq_activity().held) return;
    if (try_to_become(AQ_DRAINING)) aq_let_one_pass();
}

/* Returns whether anything changed, so that it is worth another look at once. */
static bool act_behind_latch(const struct view *view) {
    if (state == AQ_OPEN) {
        aq_shut_latch();
        shut_at = view->now;
        step_at = view->now + BEFORE_STEPPING;
        become(AQ_DRAINING);
        wake_siblings(view);
    }
    if (state == AQ_DRAINING) {
        if (!aq_drain()) return watch_drain(view), false;
        if (view->now - draining_since > BEFORE_STEPPING) step_at = view->now + BEFORE_STEPPING;
        worked_until = aq_activity().last_call;
        become(AQ_DRAINED);
        wake_siblings(view);
        return true;
    }
    bool moved = false;
    if (view->owes && !(view->states & (1u << AQ_OPEN | 1u << AQ_DRAINING)) && try_to_become(AQ_MOVING)) {
        drain_bound = FIRST_DRAIN;
        EACH(card) moved |= give_back(card);
        if (moved && aq_activity().held) EACH(card) claim_of(card)->displaced = true;
        become(AQ_DRAINED);
    } else if (view->owes && !view->away) {
        step_towards_siblings(view);
    }
    if (!moved && claim_of(cards)->waiting_since) EACH(card) moved |= take_back(card);
    if (moved) wake_siblings(view);
    return moved;
}

static void reopen(const struct view *view) {
    CUresult status = finish_arrivals();
    if (status) return fail(status);
    if (failed) aq_fail_latch(CUDA_SUCCESS);
    failed = false;
    if (!try_to_become(AQ_OPEN)) return;
    aq_open_latch();
    wake_siblings(view);
}

/* Those who owe us room may be asleep. Returns whether there are any. */
static bool ring_givers(void) {
    static int64_t rung_at, rung_for;
    int64_t demand = 0;
    EACH(card) if (card->survey.card.count) demand += self_on(card)->on_card + self_on(card)->on_host + self_on(card)->wanted;
    /* A program that loads a model asks hundreds of times, and each would wait for a giver's next look. */
    bool any = false, due = demand != rung_for || aq_now() - rung_at > CONTENDED_NAP;
    EACH(card) {
        for (size_t index = 1; index < card->survey.card.count && card->verdict.first == 0; index++) {
            const struct aq_borrower *other = &card->survey.card.all[index];
            any |= card->verdict.owed[index] > 0;
            /* What an idle neighbour has shown may be out of date, so it has to look for itself. */
            if (due && aq_borrowed(other) && !other->stuck) aq_ring_neighbour(card->gpu, card->survey.names[index]);
        }
    }
    if (due) rung_at = aq_now(), rung_for = demand;
    return any;
}

/* Returns how long to sleep. */
static int64_t look_and_act(void) {
    publish();
    struct view view = look_at_tenant();
    if (!view.is_member) return QUIET_NAP;
    if (view.speaks) speak(&view);
    static int told;
    int news = view.held + 2 * view.wants + 4 * (claim_of(cards)->waiting_since != 0);
    if (news != told) wake_siblings(&view);
    told = news;
    look_at_cards(&view);
    if (has_just_given) learn_patience(&view);
    bool crediting = false;
    EACH(card) {
        if (card->used) prepare_host_memory(card);
        card->gpu->file.record->tail.percent_in_turn =
            (uint8_t)(card->survey.card.count ? aq_percent_in_turn(&card->survey.card, 0, published_at) : 0);
        if (state == AQ_OPEN) pay_out_credit(card, view.now);
        crediting |= card->credit && card->gpu->file.record->cap;
    }
    bool expects_room = ring_givers();
    if (view.owes || view.away) {
        if (act_behind_latch(&view)) return 0;
    } else if (state != AQ_OPEN) {
        reopen(&view);
    }
    bool may_step = view.owes && view.held && view.states;
    if (expects_room || may_step) return EAGER_NAP;
    int64_t idle_in = claim_of(cards)->busy_until - aq_now();
    if (view.others_wait && state == AQ_OPEN && claim_of(cards)->busy_until > published_at)
        return aq_clamp(idle_in, EAGER_NAP, CONTENDED_NAP);
    return view.contended || view.owes || crediting ? CONTENDED_NAP : QUIET_NAP;
}

static void *move(void *unused) {
    aq_relax_capture();
    for (;;) {
        struct aq_watch change = {aq_mover_bell, *aq_mover_bell};
        pthread_mutex_lock(&running);
        int64_t nap = stopped || aq_locked_itself ? QUIET_NAP : look_and_act();
        pthread_mutex_unlock(&running);
        aq_announce_change(&aq_mover_looks);
        if (nap) aq_wait_for_change(&change, 1, nap);
    }
    return unused;
}

bool aq_start_mover(void) {
    const struct aq_grant *grant = aq_grant();
    card_count = 0;
    started_at = aq_now();
    if (!(cards = calloc(grant->gpu_count, sizeof *cards))) return false;
    for (; card_count < grant->gpu_count; card_count++) {
        struct card *card = &cards[card_count];
        if (!(card->gpu = aq_open_gpu(grant->gpus[card_count].uuid, (int)card_count))) return false;
        for (int device = 0; device < aq_device_count; device++) card->used |= aq_devices[device] == card->gpu;
    }
    aq_mover_bell = &claim_of(cards)->changes;
    if (aq_start_drainer() && aq_start_thread("aliquot-swap", move, NULL)) return true;
    aq_notice("refusing the GPU, because the threads that swap its memory cannot be started");
    return false;
}

void aq_stop_mover(void) {
    stopped = true;
    bool idle = aq_lock_within(&running, 2 * AQ_SECOND), whole = idle && !failed && !finish_arrivals();
    EACH(card) whole &= !card->gpu->ledger.on_host;
    if (whole)
        aq_open_latch();
    else
        aq_fail_latch(CUDA_ERROR_DEINITIALIZED);
    if (idle) pthread_mutex_unlock(&running);
}
