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

static void clear_slot(struct aq_slot *slot) {
    slot->held = 0;
    slot->managed = 0;
    slot->pid = slot->settled = 0;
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
        clear_slot(slot);
        slot->pid_namespace = stat("/proc/self/ns/pid", &pid_namespace) == 0 ? pid_namespace.st_ino : 0;
        slot->pid = (uint32_t)getpid();
        file->slot = slot;
    }
    if (file->slot) count_slot(file->record, (uint32_t)(file->slot - file->record->slots));
    return file->slot;
}

void aq_clear_dead_slots(struct aq_record_file *file) {
    for (size_t index = 0; index < aq_slots_used(file->record); index++) {
        struct aq_slot *slot = &file->record->slots[index];
        /* Taking the lock, and not just testing it, keeps a new owner out while we clear. */
        if (slot == file->slot || !(slot->pid || slot->held)) continue;
        if (!aq_try_lock_byte(file->fd, AQ_FIRST_SLOT_LOCK + (int64_t)index)) continue;
        clear_slot(slot);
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

int64_t aq_tenant_held_by_living(const struct aq_record_file *file) {
    int64_t held = 0;
    for (size_t index = 0; index < aq_slots_used(file->record); index++) {
        const struct aq_slot *slot = &file->record->slots[index];
        if (slot->held && (slot == file->slot || aq_locked_by_another(file->fd, AQ_FIRST_SLOT_LOCK + (int64_t)index, 1)))
            held += aq_clamp(slot->held, 0, MOST_BYTES);
    }
    return corrected(file->record, held);
}
