#include "record.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *map_record(struct aq_record_file *file, bool create) {
    struct stat status;
    if (fstat(file->fd, &status) != 0) return strerror(errno);
    if (create && status.st_uid != geteuid()) return "it belongs to another user";
    if (create && status.st_size == 0) {
        /* Allocating now turns a full file system into an error here, and not into SIGBUS later. */
        int error = posix_fallocate(file->fd, 0, sizeof(struct aq_record));
        if (error) return strerror(error);
        fchmod(file->fd, 0644);
    } else if (status.st_size < (off_t)sizeof(struct aq_record)) {
        return "it has been cut short";
    }
    struct aq_record *record = mmap(NULL, sizeof *record, PROT_READ | PROT_WRITE, MAP_SHARED, file->fd, 0);
    if (record == MAP_FAILED) return strerror(errno);
    if (record->head.magic == AQ_RECORD_MAGIC && record->head.version > AQ_RECORD_VERSION) {
        munmap(record, sizeof *record);
        return "it comes from a newer Aliquot than this limiter";
    }
    file->record = record;
    return NULL;
}

const char *aq_open_record(struct aq_record_file *file, const char *path, bool create) {
    file->fd = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | (create ? O_CREAT : 0), 0644);
    if (file->fd < 0) return strerror(errno);
    const char *problem = map_record(file, create);
    if (problem) close(file->fd);
    return problem;
}

void aq_close_record(struct aq_record_file *file) {
    munmap(file->record, sizeof(struct aq_record));
    close(file->fd);
}

/* A mapping keeps the file open, and with it the lock, where no program would think of closing it. */
void aq_hold_record(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) return;
    if (aq_share_byte(fd, AQ_BOOKING_LOCK)) mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
    close(fd);
}

static void clear_slot(struct aq_record *record, struct aq_slot *slot) {
    if (slot - record->slots < AQ_MEMBERS) {
        struct aq_member *member = &record->members[slot - record->slots];
        member->on_host = member->movable = member->alive_until = 0;
        member->wanted_mib = member->state = member->waits = 0;
    }
    slot->held = 0;
    slot->managed = 0;
    slot->pid = slot->settled = 0;
    slot->away = 0;
    for (int lease = 0; lease < AQ_LEASES; lease++) slot->leases[lease] = 0;
}

static void count_slot(struct aq_record *record, uint32_t index) {
    uint32_t used = record->slots_used;
    while (used <= index && !atomic_compare_exchange_weak(&record->slots_used, &used, index + 1)) continue;
}

bool aq_claim_slot(struct aq_record_file *file) {
    for (uint32_t index = 0; index < AQ_SLOTS && !file->slot; index++) {
        if (!aq_try_lock_byte(file->fd, AQ_FIRST_SLOT_LOCK + index)) continue;
        struct aq_slot *slot = &file->record->slots[index];
        struct stat pid_namespace;
        clear_slot(file->record, slot);
        slot->pid_namespace = stat("/proc/self/ns/pid", &pid_namespace) == 0 ? pid_namespace.st_ino : 0;
        slot->pid = (uint32_t)getpid();
        file->slot = slot;
    }
    if (file->slot) count_slot(file->record, (uint32_t)(file->slot - file->record->slots));
    return file->slot;
}

void aq_move_to_record(struct aq_record_file *file, struct aq_record_file *fresh) {
    const struct aq_record *old = file->record;
    struct aq_record *record = fresh->record;
    const struct aq_slot *slot = file->slot;
    if (slot && !record->slots_used) { /* the first to come brings the tenant's debts and totals */
        const size_t totals = offsetof(struct aq_record, paid_until);
        memcpy(&record->head, &old->head, sizeof old->head);
        memcpy((char *)record + totals, (const char *)old + totals, offsetof(struct aq_record, slots) - totals);
    }
    if (slot && !aq_claim_slot(fresh)) {
        aq_close_record(fresh);
        return;
    }
    if (slot) {
        memcpy(fresh->slot, slot, sizeof *slot);
        aq_unlock_byte(file->fd, AQ_FIRST_SLOT_LOCK + (slot - old->slots));
    }
    dup3(fresh->fd, file->fd, O_CLOEXEC);
    close(fresh->fd);
    file->record = record;
    file->slot = fresh->slot;
}

void aq_clear_dead_slots(struct aq_record_file *file) {
    for (size_t index = 0; index < aq_slots_used(file->record); index++) {
        struct aq_slot *slot = &file->record->slots[index];
        /* Taking the lock, and not just testing it, keeps a new owner out while we clear. */
        if (slot == file->slot || !(slot->pid || slot->held)) continue;
        if (!aq_try_lock_byte(file->fd, AQ_FIRST_SLOT_LOCK + (int64_t)index)) continue;
        clear_slot(file->record, slot);
        aq_unlock_byte(file->fd, AQ_FIRST_SLOT_LOCK + (int64_t)index);
    }
}

/* The bounds keep a damaged record from overflowing the sum. */
static const int64_t MOST_BYTES = (int64_t)1 << 50;

static int64_t corrected(const struct aq_record *record, int64_t held) {
    if (held && record->correction && aq_now() < record->correction_until)
        held += aq_clamp(record->correction, -held, MOST_BYTES);
    return held;
}

int64_t aq_tenant_held(const struct aq_record *record) {
    int64_t held = 0;
    for (size_t index = 0; index < aq_slots_used(record); index++)
        held += aq_clamp(record->slots[index].held, 0, MOST_BYTES);
    return corrected(record, held);
}

struct aq_swapped aq_tenant_swapped(const struct aq_record *record) {
    struct aq_swapped sums = {0};
    for (size_t index = 0; index < aq_slots_used(record) && index < AQ_MEMBERS; index++) {
        if (!record->slots[index].pid) continue;
        sums.movable += aq_clamp(record->members[index].movable, 0, MOST_BYTES);
        sums.on_host += aq_clamp(record->members[index].on_host, 0, MOST_BYTES);
    }
    return sums;
}

int64_t aq_tenant_held_by_living(const struct aq_record_file *file) {
    int64_t held = 0;
    for (size_t index = 0; index < aq_slots_used(file->record); index++) {
        const struct aq_slot *slot = &file->record->slots[index];
        if (slot->held && (slot == file->slot || aq_locked_by_another(file->fd, AQ_FIRST_SLOT_LOCK + (int64_t)index, 1)))
            held += aq_clamp(slot->held, 0, MOST_BYTES);
    }
    return corrected(file->record, held);
}

bool aq_tenant_of_record(const char *file_name, char tenant[NAME_MAX + 1]) {
    const char *suffix = strrchr(file_name, '.');
    if (!suffix || strcmp(suffix, AQ_RECORD_SUFFIX) != 0) return false;
    *tenant = '\0';
    strncat(tenant, file_name, (size_t)(suffix - file_name));
    return true;
}

bool aq_record_in_use(int fd) { return aq_shared_or_locked(fd, AQ_BOOKING_LOCK, AQ_FIRST_SLOT_LOCK + AQ_SLOTS); }

/* Read in one go, so that a piece that is being swapped is not seen on both sides or on neither. */
struct middle {
    int64_t outside;
    struct aq_swap_claim claim;
    struct aq_member members[AQ_MEMBERS];
    char gap[offsetof(struct aq_record, slots) - offsetof(struct aq_record, members[AQ_MEMBERS])];
    struct aq_slot slots[AQ_MEMBERS];
};

/* No figure or time that a neighbour has written may overflow a sum, or keep a turn for ever. */
static void read_borrower(const struct middle *part, uint64_t living, const struct aq_record_head *head, struct aq_holding *holding) {
    if (part->claim.booked <= 0) return;
    int64_t now = aq_now();
    struct aq_borrower *one = &holding->borrower;
    *one = (struct aq_borrower){
        .priority = (int)aq_clamp(head->priority, 1, 3),
        .percent = (int)aq_min(head->percent, 100),
        .booked = aq_min(part->claim.booked, MOST_BYTES),
        .on_card = aq_min(holding->held, MOST_BYTES),
        .waiting_since = living ? aq_clamp(part->claim.waiting_since, 0, now) : 0,
        .whole_since = part->claim.whole_since > now ? 0 : aq_max(part->claim.whole_since, 0),
        .busy_until = aq_max(part->claim.busy_until, 0),
        .time_per_gib = aq_clamp(part->claim.time_per_gib, 0, AQ_SECOND),
        .outside = aq_clamp(part->outside, 0, MOST_BYTES),
        .displaced = part->claim.displaced,
    };
    for (const struct aq_member *member = part->members; living; member++, living >>= 1) {
        if (!(living & 1)) continue;
        one->on_host = aq_min(one->on_host + aq_clamp(member->on_host, 0, MOST_BYTES), MOST_BYTES);
        one->movable = aq_min(one->movable + aq_clamp(member->movable, 0, MOST_BYTES), MOST_BYTES);
        one->wanted = aq_min(one->wanted + member->wanted_mib * AQ_MIB, MOST_BYTES);
        one->stopped |= member->state && member->alive_until < now;
        one->moving |= member->state == AQ_MOVING && member->alive_until >= now;
    }
    one->stuck = one->stopped || now < part->claim.stuck_until;
}

void aq_read_holding(int fd, int64_t own_slot, struct aq_holding *holding) {
    struct {
        struct aq_record_head head;
        int64_t memory_limit;
        uint32_t cap, slots_used;
    } start;
    _Static_assert(sizeof start == offsetof(struct aq_record, paid_until), "the start of a record");
    *holding = (struct aq_holding){0};
    if (pread(fd, &start, sizeof start, 0) != sizeof start || start.head.magic != AQ_RECORD_MAGIC) return;
    holding->limit = aq_clamp(start.memory_limit, 0, MOST_BYTES);
    struct middle middle = {0};
    if (pread(fd, &middle, sizeof middle, offsetof(struct aq_record, outside)) < 0) return;
    uint64_t living = 0;
    for (int64_t index = 0; index < aq_min(start.slots_used, AQ_SLOTS); index++) {
        struct aq_slot slot;
        if (index < AQ_MEMBERS)
            memcpy((void *)&slot, (const void *)&middle.slots[index], sizeof slot);
        else if (pread(fd, &slot, sizeof slot, (off_t)offsetof(struct aq_record, slots[index])) != sizeof slot)
            break;
        if (!slot.pid || (index != own_slot && !aq_locked_by_another(fd, AQ_FIRST_SLOT_LOCK + index, 1))) continue;
        if (index < AQ_MEMBERS) living |= (uint64_t)1 << index;
        int64_t held = aq_clamp(slot.held, 0, MOST_BYTES);
        holding->held += held;
        holding->managed += aq_clamp(slot.managed, 0, held);
        holding->active = true;
    }
    read_borrower(&middle, living, &start.head, holding);
}
