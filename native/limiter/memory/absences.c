#include "absences.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "measure.h"

atomic_bool aq_locked_itself;

static uint64_t own_namespace(void) {
    struct stat pid_namespace;
    return stat("/proc/self/ns/pid", &pid_namespace) == 0 ? pid_namespace.st_ino : 0;
}

/* A process that has died is not listed either, but the children that it forked keep its memory on the card. */
static bool is_running(const struct aq_gpu *gpu, const struct aq_slot *slot, size_t index) {
    char path[32], target[1];
    if (slot == gpu->file.slot) return true;
    snprintf(path, sizeof path, "/proc/%u/exe", (unsigned)slot->pid);
    return aq_locked_by_another(gpu->file.fd, AQ_FIRST_SLOT_LOCK + (int64_t)index, 1) && readlink(path, target, 1) == 1;
}

struct aq_slot *aq_slot_of(struct aq_gpu *gpu, int pid) {
    struct aq_record *record = gpu->file.record;
    uint64_t here = own_namespace();
    for (size_t index = 0; index < aq_slots_used(record); index++) {
        struct aq_slot *slot = &record->slots[index];
        if (slot->pid == (uint32_t)pid && slot->pid_namespace == here && is_running(gpu, slot, index)) return slot;
    }
    return NULL;
}

void aq_mark_away(struct aq_slot *slot) {
    int64_t held = slot->held, away = slot->away;
    if (held <= 0 || away > 0 || !atomic_compare_exchange_strong(&slot->away, &away, held)) return;
    slot->managed = 0;
    slot->held = 0;
}

int64_t aq_mark_back(struct aq_slot *slot, int64_t state) {
    int64_t away = slot->away;
    if (!away || !atomic_compare_exchange_strong(&slot->away, &away, state) || away < 0) return 0;
    return slot->held = away;
}

bool aq_any_away(const struct aq_record *record) {
    for (size_t index = 0; index < aq_slots_used(record); index++)
        if (record->slots[index].away > 0 && record->slots[index].settled) return true;
    return false;
}

void aq_follow_absences(struct aq_gpu *gpu) {
    struct aq_record *record = gpu->file.record;
    size_t count = aq_slots_used(record), asked = 0;
    uint64_t here = own_namespace();
    /* The slots are read before NVML is, so that a change in between is noticed and left for the next time. */
    struct aq_sighting *sightings = calloc(count ?: 1, sizeof *sightings);
    int64_t *before = calloc(count ?: 1, sizeof *before);
    for (size_t index = 0; sightings && before && index < count; index++) {
        const struct aq_slot *slot = &record->slots[index];
        before[index] = slot->away;
        /* Only a process that has found itself in NVML can be missed there. */
        if (slot->settled && slot->pid_namespace == here) asked += (sightings[index].pid = slot->pid) != 0;
    }
    if (!asked || !aq_look_for_processes(gpu, sightings, count)) count = 0;
    for (size_t index = 0; index < count; index++) {
        struct aq_slot *slot = &record->slots[index];
        if (!sightings[index].pid || slot->pid != sightings[index].pid || slot->away != before[index]) continue;
        if (sightings[index].listed)
            aq_mark_back(slot, 0);
        else if (!before[index] && slot->settled && is_running(gpu, slot, index))
            aq_mark_away(slot);
    }
    free(sightings);
    free(before);
}

int64_t aq_held_by_absent(struct aq_gpu *gpu, int record_fd) {
    struct aq_slot slots[AQ_MEMBERS];
    struct aq_sighting sightings[AQ_MEMBERS] = {0};
    if (pread(record_fd, slots, sizeof slots, offsetof(struct aq_record, slots)) != sizeof slots) return 0;
    uint64_t here = own_namespace();
    for (int index = 0; index < AQ_MEMBERS; index++) sightings[index].pid = slots[index].pid;
    if (!aq_look_for_processes(gpu, sightings, AQ_MEMBERS)) return 0;
    int64_t bytes = 0;
    for (int index = 0; index < AQ_MEMBERS; index++) {
        const struct aq_slot *slot = &slots[index];
        if (sightings[index].listed || !slot->settled || slot->pid_namespace != here) continue;
        int64_t held = aq_clamp(slot->held, 0, AQ_NO_LIMIT);
        if (aq_locked_by_another(record_fd, AQ_FIRST_SLOT_LOCK + index, 1)) bytes += held - aq_clamp(slot->managed, 0, held);
    }
    return bytes;
}
