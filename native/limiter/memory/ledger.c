#include "ledger.h"

#include <inttypes.h>

#include "absences.h"
#include "caches.h"
#include "compute/gate.h"
#include "measure.h"
#include "process.h"
#include "room.h"
#include "swap/elastic.h"
#include "swap/loans.h"

/* The ledger's guesses are trusted for this much growth, and not at all this close to the limit. */
#define TRUSTED_GROWTH (256 * AQ_MIB)
#define NEAR_LIMIT (32 * AQ_MIB)

atomic_bool aq_growth_possible;

static void publish(struct aq_gpu *gpu) {
    struct aq_ledger *ledger = &gpu->ledger;
    struct aq_slot *slot = gpu->file.slot;
    if (!slot) return;
    int64_t managed = ledger->managed + ledger->promises.managed, away;
    int64_t held = aq_max(ledger->tracked + ledger->unexplained, 0) + ledger->promises.plain + managed;
    do { /* a sibling may be marking us as away, or as back */
        away = slot->away;
        atomic_store_explicit(&slot->managed, away > 0 ? 0 : managed, memory_order_relaxed);
        slot->held = (away > 0 ? 0 : held) + ledger->pending;
    } while (slot->away != away);
    struct aq_member *member = aq_elastic ? aq_own_member(&gpu->file) : NULL;
    if (!member) return;
    member->movable = ledger->movable;
    member->on_host = ledger->on_host;
}

bool aq_join(struct aq_gpu *gpu) {
    if (gpu->file.slot) return true;
    pthread_mutex_lock(&gpu->ledger.lock);
    bool joined = aq_claim_slot(&gpu->file);
    publish(gpu);
    pthread_mutex_unlock(&gpu->ledger.lock);
    if (joined) aq_gate_review(gpu->gate);
    if (joined && aq_elastic) aq_wake_mover(); /* which makes us a member */
    return joined;
}

static bool may_have_grown(struct aq_gpu *gpu) {
    if (aq_growth_possible && atomic_exchange(&aq_growth_possible, false))
        for (int device = 0; device < aq_device_count; device++) aq_devices[device]->ledger.may_have_grown = true;
    return gpu->ledger.may_have_grown;
}

static int64_t limit_now(struct aq_gpu *gpu) {
    return gpu->unbooked ? aq_min(gpu->memory_limit, aq_look_for_room(gpu).allowance) : gpu->memory_limit;
}

enum mobility { IMMOVABLE, MOVABLE };

/* What is on the host counts against the limit, and what cannot go there against the booking. */
static int64_t room_under(const struct aq_gpu *gpu, int64_t limit, enum mobility mobility) {
    int64_t held = aq_tenant_held(gpu->file.record);
    if (!gpu->swaps) return limit - held;
    struct aq_swapped swapped = aq_tenant_swapped(gpu->file.record);
    int64_t left = limit - held - swapped.on_host;
    return mobility == MOVABLE ? left : aq_min(left, gpu->booked - held + swapped.movable);
}

static int64_t room(struct aq_gpu *gpu, enum mobility mobility) {
    int64_t limit = limit_now(gpu); /* first, since the look can lead to a new record */
    return room_under(gpu, limit, mobility);
}

/* The same by the bookings that were last seen. */
static int64_t likely_room(const struct aq_gpu *gpu, enum mobility mobility) {
    int64_t limit = gpu->unbooked ? aq_min(gpu->memory_limit, aq_last_allowance(&gpu->room)) : gpu->memory_limit;
    return room_under(gpu, limit, mobility);
}

int64_t aq_settle(struct aq_gpu *gpu) {
    struct aq_ledger *ledger = &gpu->ledger;
    if (!aq_join(gpu) || gpu->file.slot->away > 0) return 0;
    may_have_grown(gpu);
    ledger->may_have_grown = false;
    aq_recount_caches(gpu);
    pthread_mutex_lock(&ledger->lock);
    int64_t turnover = ledger->turnover;
    pthread_mutex_unlock(&ledger->lock);

    int64_t figure = aq_measure_process(gpu);

    pthread_mutex_lock(&ledger->lock);
    int64_t before = ledger->unexplained, doubt = ledger->turnover - turnover + ledger->pending;
    if (figure >= 0) {
        /* If other threads were allocating meanwhile, the reading is only good to within `doubt`. */
        int64_t difference = figure - ledger->tracked;
        ledger->unexplained = aq_clamp(before, difference - doubt, difference + doubt);
        aq_match_promises(&ledger->promises, ledger->unexplained);
        if (doubt) ledger->may_have_grown = true;
        gpu->file.slot->settled = true;
        gpu->file.record->correction = 0; /* the agent's figure would now count the same memory twice */
        publish(gpu);
    }
    ledger->settled_turnover = turnover;
    ledger->settled_tracked = ledger->tracked;
    int64_t surprise = ledger->unexplained - before;
    pthread_mutex_unlock(&ledger->lock);
    return surprise;
}

void aq_review_ledger(struct aq_gpu *gpu) {
    struct aq_ledger *ledger = &gpu->ledger;
    if (aq_locked_itself) return;
    aq_recount_caches(gpu);
    pthread_mutex_lock(&ledger->lock);
    aq_clear_dead_slots(&gpu->file);
    if (gpu->file.slot) aq_claim_slot(&gpu->file); /* with `publish`, mends a record that was overwritten */
    publish(gpu);
    bool changed = ledger->turnover != ledger->settled_turnover;
    pthread_mutex_unlock(&ledger->lock);
    if (may_have_grown(gpu) || changed) aq_settle(gpu);
}

/* Whether to ask NVML before `bytes` more are taken. */
static bool worth_settling(struct aq_gpu *gpu, int64_t bytes) {
    struct aq_ledger *ledger = &gpu->ledger;
    pthread_mutex_lock(&ledger->lock);
    int64_t growth = ledger->tracked + bytes - ledger->settled_tracked;
    bool changed = ledger->turnover != ledger->settled_turnover;
    pthread_mutex_unlock(&ledger->lock);
    /* Taking and freeing one block over and over is the hot case, and cannot add up to anything. */
    if (!bytes && growth <= AQ_BLOCK) return false;
    return may_have_grown(gpu) || (changed && (growth > TRUSTED_GROWTH || likely_room(gpu, MOVABLE) - bytes < NEAR_LIMIT));
}

enum outcome { TAKEN, OVER_LIMIT, CARD_FULL };

static void show_claim(struct aq_gpu *gpu, int64_t bytes, enum mobility mobility) {
    if (mobility == MOVABLE) aq_count_movable(gpu, bytes, 0);
    aq_commit(gpu, -bytes, 0, false);
}

static enum outcome set_aside(struct aq_gpu *gpu, int64_t bytes, enum mobility mobility) {
    /* With no claim to show, one look is enough. */
    if (!bytes) return room(gpu, mobility) < 0 ? OVER_LIMIT : TAKEN;
    /* A hopeless request must not push a sibling over, even briefly. */
    if (likely_room(gpu, mobility) < bytes && room(gpu, mobility) < bytes) return OVER_LIMIT;
    bool borrows = aq_elastic && gpu->swaps && aq_own_member(&gpu->file);
    if (borrows && !aq_may_borrow(gpu, bytes)) return CARD_FULL;
    /* Each process shows its claim before it adds up the others', so two can never both take the last room. */
    show_claim(gpu, bytes, mobility);
    enum outcome outcome = room(gpu, mobility) < 0 ? OVER_LIMIT : borrows && !aq_loan_stands(gpu) ? CARD_FULL : TAKEN;
    if (outcome != TAKEN) show_claim(gpu, -bytes, mobility);
    return outcome;
}

static enum outcome try_reserve(struct aq_gpu *gpu, int64_t bytes, enum mobility mobility) {
    if (!aq_join(gpu)) return OVER_LIMIT;
    int64_t honoured = gpu->file.record->swap.honoured;
    if (honoured < gpu->booked && aq_tenant_held(gpu->file.record) + bytes > honoured) aq_await_booking(gpu);
    if (aq_any_away(gpu->file.record)) aq_follow_absences(gpu);
    if (worth_settling(gpu, bytes)) aq_settle(gpu);
    enum outcome outcome = set_aside(gpu, bytes, mobility);
    if (outcome != OVER_LIMIT) return outcome;
    aq_review_ledger(gpu);
    if (aq_slots_used(gpu->file.record) > 1) aq_follow_absences(gpu);
    if ((outcome = set_aside(gpu, bytes, mobility)) != OVER_LIMIT) return outcome;
    aq_trim_caches(gpu); /* as the driver does before it gives up */
    aq_settle(gpu);
    return set_aside(gpu, bytes, mobility);
}

/* Within its limit a tenant is never refused for its neighbours' sake. It waits until they have made room. */
static bool reserve(struct aq_gpu *gpu, int64_t bytes, enum mobility mobility) {
    enum outcome outcome = try_reserve(gpu, bytes, mobility);
    if (outcome != CARD_FULL) return outcome == TAKEN;
    aq_want_room(gpu, bytes);
    do aq_await_room();
    while ((outcome = try_reserve(gpu, bytes, mobility)) == CARD_FULL);
    aq_want_room(gpu, -bytes);
    return outcome == TAKEN;
}

bool aq_try_reserve(struct aq_gpu *gpu, int64_t bytes) { return try_reserve(gpu, bytes, IMMOVABLE) == TAKEN; }

static bool refuse(struct aq_gpu *gpu, int64_t bytes, int64_t already_charged) {
    gpu->file.record->refusals++;
    /* Frameworks probe for the limit, so only the first refusal is worth a line. */
    if (atomic_exchange(&gpu->ledger.refusal_reported, true)) return false;
    int64_t limit = limit_now(gpu);
    if (!gpu->file.slot && aq_slots_used(gpu->file.record) == AQ_SLOTS)
        aq_notice("refused GPU memory: this tenant already has %d processes on the GPU", AQ_SLOTS);
    else if (gpu->swaps && room(gpu, MOVABLE) >= bytes - already_charged)
        aq_notice("refused %" PRId64 " MiB of GPU memory that cannot be swapped: such memory must fit into the %" PRId64
                  " MiB that this tenant has booked", aq_round_up((uint64_t)bytes, AQ_MIB) / AQ_MIB, gpu->booked / AQ_MIB);
    else
        aq_notice("refused %" PRId64 " MiB of GPU memory: this tenant holds %" PRId64 " of its %" PRId64 " MiB%s",
                  aq_round_up((uint64_t)bytes, AQ_MIB) / AQ_MIB,
                  (limit - room_under(gpu, limit, MOVABLE) - already_charged) / AQ_MIB, limit / AQ_MIB,
                  limit < gpu->memory_limit ? ", since it has booked none and others have booked or hold the rest" : "");
    return false;
}

bool aq_reserve(struct aq_gpu *gpu, int64_t bytes) { return reserve(gpu, bytes, IMMOVABLE) || refuse(gpu, bytes, 0); }

bool aq_reserve_movable(struct aq_gpu *gpu, int64_t bytes, bool report) {
    return reserve(gpu, bytes, MOVABLE) || (report && refuse(gpu, bytes, 0));
}

void aq_count_movable(struct aq_gpu *gpu, int64_t movable, int64_t on_host) {
    pthread_mutex_lock(&gpu->ledger.lock);
    gpu->ledger.movable += movable;
    gpu->ledger.on_host += on_host;
    publish(gpu);
    pthread_mutex_unlock(&gpu->ledger.lock);
}

bool aq_make_immovable(struct aq_gpu *gpu, int64_t bytes) {
    aq_count_movable(gpu, -bytes, 0);
    if (room_under(gpu, AQ_NO_LIMIT, IMMOVABLE) >= 0) return true;
    aq_count_movable(gpu, bytes, 0);
    return refuse(gpu, bytes, bytes);
}

bool aq_reserve_in_order(struct aq_gpu *gpu, int64_t bytes, CUstream stream) {
    if (aq_try_reserve(gpu, bytes)) return true;
    CUstreamCaptureMode mode = aq_relax_capture();
    aq_cuda.cuStreamSynchronize(stream);
    aq_restore_capture(mode);
    return aq_reserve(gpu, bytes);
}

bool aq_may_keep(struct aq_gpu *gpu, int64_t bytes) { return aq_try_reserve(gpu, 0) || refuse(gpu, bytes, bytes); }

bool aq_may_return(struct aq_gpu *gpu, int64_t bytes) {
    pthread_mutex_lock(&gpu->ledger.lock);
    aq_clear_dead_slots(&gpu->file);
    pthread_mutex_unlock(&gpu->ledger.lock);
    return room(gpu, MOVABLE) >= 0 || refuse(gpu, bytes, bytes);
}

bool aq_promise(struct aq_gpu *gpu, struct aq_promise promise) {
    if (promise.bytes <= AQ_LEAST_PROMISE) return true;
    struct aq_ledger *ledger = &gpu->ledger;
    int64_t reserved = promise.dormant ? 0 : aq_round_up((uint64_t)promise.bytes, AQ_BLOCK);
    aq_settle(gpu); /* or earlier growth would pass for this */
    if (reserved && !aq_reserve(gpu, reserved)) return false;
    pthread_mutex_lock(&ledger->lock);
    promise.baseline = ledger->unexplained;
    aq_add_promise(&ledger->promises, promise);
    ledger->pending -= reserved;
    publish(gpu);
    pthread_mutex_unlock(&ledger->lock);
    aq_note_possible_growth();
    return true;
}

int64_t aq_withdraw(struct aq_gpu *gpu, const void *context, const void *owner) {
    pthread_mutex_lock(&gpu->ledger.lock);
    int64_t bytes = aq_drop_promises(&gpu->ledger.promises, context, owner);
    publish(gpu);
    pthread_mutex_unlock(&gpu->ledger.lock);
    return bytes;
}

void aq_commit(struct aq_gpu *gpu, int64_t reserved, int64_t bytes, bool managed) {
    struct aq_ledger *ledger = &gpu->ledger;
    if (!reserved && !bytes) return;
    pthread_mutex_lock(&ledger->lock);
    /* The driver has just served us, so we are on the card, even where NVML cannot show that. */
    if (bytes > 0 && gpu->file.slot && gpu->file.slot->away) aq_mark_back(gpu->file.slot, 0);
    if (bytes > 0 && aq_locked_itself) aq_locked_itself = false;
    ledger->pending -= reserved;
    *(managed ? &ledger->managed : &ledger->tracked) += bytes;
    ledger->turnover += bytes < 0 ? -bytes : bytes;
    publish(gpu);
    pthread_mutex_unlock(&ledger->lock);
}

void aq_forget_unexplained(struct aq_gpu *gpu) {
    pthread_mutex_lock(&gpu->ledger.lock);
    gpu->ledger.unexplained = 0;
    if (gpu->file.slot) { /* NVML no longer lists us, which is no sign of a checkpoint */
        gpu->file.slot->settled = false;
        gpu->file.slot->away = 0;
    }
    publish(gpu);
    pthread_mutex_unlock(&gpu->ledger.lock);
}
