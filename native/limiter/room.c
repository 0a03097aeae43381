#include "room.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "folder.h"
#include "memory/absences.h"
#include "memory/measure.h"
#include "table.h"
#include "tenant.h"

/* Programs outside any tenant ask nobody, so a newer figure for them would promise nothing more. */
#define OUTSIDE_INTERVAL (20 * AQ_MS)
#define IDLE_OUTSIDE_INTERVAL (500 * AQ_MS)
/* The driver takes some MiB for each new process, and charges them to nobody. Borrowers leave this much for that. */
#define MARGIN (64 * AQ_MIB)

/* The other tenants of a GPU. */
struct census {
    int64_t booked;
    int64_t beyond;  /* what they hold over their bookings */
    int64_t borrowed, headroom; /* the part of that which can be swapped out, and the most that one of them may have */
    struct aq_survey *survey;   /* where to list those, if anywhere */
    int64_t on_card; /* what NVML should show for them and for us */
    int64_t outside; /* the most that one who waits for room has measured beyond that */
    bool moving, calls_roll;
    int64_t absent; /* with `calls_roll`, the part of `beyond` and `on_card` that a checkpoint has taken off the card */
    uint64_t listing;
    size_t counted_count;
    uint64_t counted[AQ_MAX_MARKS]; /* the tenants of `aliquot run` among them, and we if we are one */
};

static bool starts_with(const char *text, const char *start) { return strncmp(text, start, strlen(start)) == 0; }

/* The record's limit is only the second choice, since variables can have lowered it, or set it. */
static int64_t booked_by(const struct aq_gpu *gpu, const char *tenant, const struct aq_holding *holding) {
    /* Nobody has checked that limits set by hand fit together, so they keep no room from each other. */
    if (starts_with(tenant, AQ_PRELOAD_PREFIX)) return aq_standing() == AQ_GRANTED && holding->active ? holding->limit : 0;
    for (int place = 0; place < AQ_PLACES && starts_with(tenant, AQ_RUN_PREFIX); place++) {
        char path[PATH_MAX];
        struct aq_grant grant;
        aq_place_for(aq_state_folder(), tenant, place, path);
        if (aq_read_grant(strcat(path, "/etc/grant"), &grant) || strcmp(grant.tenant, tenant) != 0) continue;
        int index = aq_find_granted(&grant, gpu->uuid);
        return index < 0 ? 0 : aq_min(grant.gpus[index].share.memory, AQ_NO_LIMIT);
    }
    return holding->borrower.booked ?: holding->limit;
}

static void count_borrower(const char *tenant, const struct aq_holding *holding, int64_t booked, struct census *census) {
    struct aq_borrower one = holding->borrower;
    one.id = aq_hash_text(tenant);
    one.booked = booked;
    census->borrowed = aq_min(census->borrowed + aq_min(aq_borrowed(&one), one.movable), AQ_NO_LIMIT);
    census->headroom = aq_max(census->headroom, holding->limit - booked);
    if (one.waiting_since && !one.stopped) census->outside = aq_max(census->outside, one.outside);
    census->moving |= one.moving;
    struct aq_survey *survey = census->survey;
    if (!survey || survey->card.count == AQ_MAX_BORROWERS) return;
    snprintf(survey->names[survey->card.count], AQ_TENANT_SIZE, "%.199s", tenant);
    survey->card.all[survey->card.count++] = one;
}

static void pass_over_mark(const char *tenant, struct census *census) {
    if (starts_with(tenant, AQ_RUN_PREFIX) && census->counted_count < AQ_MAX_MARKS)
        census->counted[census->counted_count++] = strtoull(tenant + strlen(AQ_RUN_PREFIX), NULL, 16);
}

static void count_tenant(struct aq_gpu *gpu, const char *tenant, int fd, struct census *census) {
    struct aq_holding holding;
    bool of_run = starts_with(tenant, AQ_RUN_PREFIX);
    if (of_run && !aq_record_in_use(fd)) {
        census->listing += aq_hash_text(tenant); /* it has ended, or only its mark shows it */
        return;
    }
    aq_read_holding(fd, -1, &holding);
    census->on_card += holding.held - holding.managed;
    int64_t booked = booked_by(gpu, tenant, &holding);
    census->booked = aq_min(census->booked + booked, AQ_NO_LIMIT);
    census->beyond = aq_min(census->beyond + aq_max(holding.held - booked, 0), AQ_NO_LIMIT);
    if (holding.borrower.booked) count_borrower(tenant, &holding, booked, census);
    if (census->calls_roll && !booked && holding.held) census->absent += aq_min(aq_held_by_absent(gpu, fd), holding.held);
    pass_over_mark(tenant, census);
}

/* What this process has only set aside must not pass for memory that a program outside holds, or it would take booked room.
 * For a borrower the other error is worse: neighbours would be swapped out for what it has just taken itself. */
static int64_t own_on_card(struct aq_gpu *gpu, bool borrows) {
    struct aq_ledger *ledger = &gpu->ledger;
    pthread_mutex_lock(&ledger->lock);
    const struct aq_record *record = gpu->file.record;
    int64_t bytes = aq_tenant_held_by_living(&gpu->file) - (borrows ? 0 : ledger->pending) - ledger->promises.plain;
    for (size_t i = 0; i < aq_slots_used(record); i++) bytes -= aq_clamp(record->slots[i].managed, 0, AQ_NO_LIMIT);
    pthread_mutex_unlock(&ledger->lock);
    return aq_max(bytes, 0);
}

static void take_census(struct aq_gpu *gpu, struct aq_survey *survey, bool calls_roll, struct census *census) {
    *census = (struct census){.listing = 1, .on_card = own_on_card(gpu, survey), .survey = survey, .calls_roll = calls_roll};
    if (survey) survey->card.count = 1;
    pass_over_mark(aq_grant()->tenant, census);
    DIR *listing = opendir(gpu->directory);
    if (!listing) return;
    struct stat status;
    if (fstat(dirfd(listing), &status) == 0)
        census->listing = aq_mix(status.st_ino) + (uint64_t)(status.st_ctim.tv_sec * AQ_SECOND + status.st_ctim.tv_nsec);
    for (struct dirent *entry; (entry = readdir(listing));) {
        char tenant[NAME_MAX + 1];
        if (!aq_tenant_of_record(entry->d_name, tenant) || strcmp(tenant, aq_grant()->tenant) == 0) continue;
        int fd = openat(dirfd(listing), entry->d_name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
        if (fd < 0) continue;
        count_tenant(gpu, tenant, fd, census);
        close(fd);
    }
    closedir(listing);
}

static bool is_counted(const struct census *census, const struct aq_mark *mark) {
    for (size_t i = 0; i < census->counted_count; i++)
        if (census->counted[i] == mark->tenant) return true;
    return false;
}

/* What tenants have booked whose records are gone, or are not open while they start a program. */
static int64_t booked_by_marks(struct aq_gpu *gpu, const struct census *census) {
    struct aq_room_memo *memo = &gpu->room;
    char path[PATH_MAX];
    bool stale = memo->listing != census->listing;
    int64_t booked = 0;
    for (size_t i = 0; i < memo->mark_count && !stale; i++)
        if (!is_counted(census, &memo->marks[i]))
            stale = !aq_still_marked(realpath(gpu->directory, path) ?: gpu->directory, &memo->marks[i]);
    if (stale) memo->mark_count = aq_find_marks(realpath(gpu->directory, path) ?: gpu->directory, memo->marks);
    memo->listing = census->listing;
    for (size_t i = 0; i < memo->mark_count; i++)
        if (!is_counted(census, &memo->marks[i])) booked += memo->marks[i].memory;
    return booked;
}

/* Brings `census` up to date too. Tenants go on while NVML is asked, so the larger of their sums counts. */
static void measure_outside(struct aq_gpu *gpu, struct census *census) {
    struct aq_room_memo *memo = &gpu->room;
    int64_t before = census->on_card, used;
    size_t total;
    if (aq_measure_card(gpu->uuid, &memo->capacity, &used)) {
        /* Records that show more than the card holds are the sign of a checkpoint. Memory that is wrongly taken
         * to have left still counts, as outside. */
        take_census(gpu, census->survey, !census->survey && gpu->file.slot && before > used + MARGIN, census);
        memo->outside = aq_max(used - aq_max(before, census->on_card) + census->absent, 0);
        memo->any_absent = census->absent;
    } else if (!memo->capacity && gpu->gate && aq_cuda.cuDeviceTotalMem_v2(&total, gpu->device) == CUDA_SUCCESS) {
        memo->capacity = (int64_t)total;
    }
    memo->measured_at = aq_now();
}

static bool is_taking(struct aq_gpu *gpu) {
    pthread_mutex_lock(&gpu->ledger.lock);
    bool taking = gpu->ledger.pending;
    pthread_mutex_unlock(&gpu->ledger.lock);
    return taking;
}

/* With the memo's lock. Gives what the others have booked. */
static int64_t look(struct aq_gpu *gpu, struct aq_survey *survey, int64_t interval, struct census *census) {
    take_census(gpu, survey, false, census);
    int64_t booked = census->booked + booked_by_marks(gpu, census);
    if (!booked || aq_now() - gpu->room.measured_at <= interval) return booked;
    /* Pieces on their way are in the ledgers and not on the card, so a reading would come out too low. */
    if (survey && gpu->room.capacity && (census->moving || is_taking(gpu))) return booked;
    measure_outside(gpu, census);
    return census->booked + booked_by_marks(gpu, census);
}

struct aq_room aq_look_for_room(struct aq_gpu *gpu) {
    struct aq_room_memo *memo = &gpu->room;
    struct aq_room room = {AQ_NO_LIMIT, AQ_NO_LIMIT};
    struct census census;
    aq_keep_listed(gpu);
    pthread_mutex_lock(&memo->lock);
    int64_t booked = look(gpu, NULL, memo->any_absent ? -1 : OUTSIDE_INTERVAL, &census);
    if (booked && memo->capacity) {
        room.unbooked = aq_max(memo->capacity - booked - census.headroom, 0);
        int64_t taken = census.beyond - census.absent - aq_min(census.borrowed, census.headroom) + memo->outside;
        room.allowance = aq_max(room.unbooked - taken, 0);
    }
    memo->withheld = AQ_NO_LIMIT - room.allowance;
    pthread_mutex_unlock(&memo->lock);
    return room;
}

void aq_survey_card(struct aq_gpu *gpu, bool short_of_room, struct aq_survey *survey) {
    struct aq_room_memo *memo = &gpu->room;
    struct aq_holding own;
    struct census census;
    pthread_mutex_lock(&memo->lock);
    int64_t booked = look(gpu, survey, short_of_room ? OUTSIDE_INTERVAL : IDLE_OUTSIDE_INTERVAL, &census);
    const struct aq_slot *slot = gpu->file.slot;
    aq_read_holding(gpu->file.fd, slot ? slot - gpu->file.record->slots : -1, &own);
    struct aq_borrower *self = &survey->card.all[0];
    *self = own.borrower;
    self->id = aq_hash_text(aq_grant()->tenant);
    self->booked = self->booked ?: gpu->booked;
    self->on_card = own.held;
    int64_t capacity = booked && memo->capacity ? memo->capacity : AQ_NO_LIMIT;
    /* One that waits is believed. Or it would wait on for the last MiB, which its neighbours took to be free. */
    if (gpu->swaps) gpu->file.record->outside = memo->outside;
    int64_t outside = aq_max(memo->outside, census.outside) + MARGIN;
    survey->card.spare = capacity - booked - census.beyond - outside - aq_max(self->booked, self->on_card);
    pthread_mutex_unlock(&memo->lock);
    survey->taken_at = aq_now();
}

bool aq_others_borrow(struct aq_gpu *gpu) {
    struct census census;
    take_census(gpu, NULL, false, &census);
    return census.borrowed;
}

void aq_ring_neighbour(const struct aq_gpu *gpu, const char *tenant) {
    char path[PATH_MAX + AQ_TENANT_SIZE + 8];
    snprintf(path, sizeof path, "%s/%.199s" AQ_RECORD_SUFFIX, gpu->directory, tenant);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) return;
    struct aq_record *record = mmap(NULL, offsetof(struct aq_record, members), PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    if (record == MAP_FAILED) return;
    aq_wake_watchers(&record->swap.changes);
    munmap(record, offsetof(struct aq_record, members));
}
