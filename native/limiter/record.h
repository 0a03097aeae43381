/* The usage record: one file per tenant and GPU, which the tenant's processes map and everyone else
 * only reads. aliquot/limiter/records.py holds the same layout, and docs/formats.md describes it. */
#pragma once

#include <limits.h>

#include "os.h"
#include "swap/order.h"

#define AQ_RECORD_MAGIC 0x4547415355514c41u /* "ALQUSAGE" */
#define AQ_RECORD_SUFFIX ".usage"

enum {
    AQ_RECORD_VERSION = 1,
    AQ_SLOTS = 1024,
    AQ_MEMBERS = 64, /* a process in a later slot keeps all of its memory on the card */
    AQ_TIMELINE_WORDS = 4096,
    AQ_BOOKING_LOCK = 0, /* the byte that all of a tenant's processes lock for reading */
    /* A process holds the lock on byte AQ_FIRST_SLOT_LOCK + i for as long as it owns slot i. Forked
     * children inherit it, just as they inherit the descriptors that keep its GPU memory alive. */
    AQ_FIRST_SLOT_LOCK = 1,
};

/* A claim on the GPU is a set of deadlines that its owner keeps renewing. */
enum aq_lease { AQ_RUNNING, AQ_WAITING, AQ_OVERRUNNING, AQ_LEASES };

/* What neighbours read, in one pread. */
struct aq_record_head {
    _Atomic uint64_t magic;
    _Atomic uint32_t version;
    _Atomic uint32_t changes; /* futex word, bumped when the claim changes */
    _Atomic uint32_t percent;
    _Atomic uint16_t priority;
    _Atomic uint8_t light;  /* 1 while it runs beside its equals and takes no turns, see turns.h */
    _Atomic uint8_t parked; /* 1 while its queued work stands at the door, see door.h */
    _Atomic int64_t leases[AQ_LEASES];
    _Atomic uint64_t virtual_time; /* sealed, see turns.h */
    _Atomic int64_t active_at;
};

/* What neighbours read beyond the head. Older limiters leave it zero. See turns.h. */
struct aq_claim_tail {
    _Atomic int64_t floor_served_until;
    _Atomic uint8_t brief;
    _Atomic uint8_t percent_in_turn; /* unless 0, it stands for the head's, see swap/order.h */
    _Atomic uint8_t checking;
    uint8_t reserved[5];
};

enum { AQ_WHOLE_DISCOUNT = 1 << 16 };

/* A tenant's place in an overlap group, see compute/groups.h. Others leave it zero. */
struct aq_membership {
    _Atomic uint64_t group; /* stands for the MPS server */
    _Atomic int64_t apart_until, spell;
    _Atomic uint32_t side;
    _Atomic uint32_t discount; /* the part of its time that is charged to the members it overlaps with */
};

struct aq_slot {
    _Atomic int64_t held; /* bytes, with `managed` and allocations under way */
    _Atomic int64_t managed;
    _Atomic int64_t leases[AQ_LEASES];
    _Atomic uint64_t pid_namespace; /* the inode; with `pid` only for reports, never for identity */
    _Atomic uint32_t pid;
    _Atomic uint32_t settled; /* 1 once the process has found itself in NVML */
    _Atomic int64_t away;     /* what a checkpoint has taken out of `held`, see memory/absences.h */
};

/* What a tenant that can swap tells its neighbours, see swap/order.h. Others leave it zero. */
struct aq_swap_claim {
    _Atomic int64_t booked;   /* what stays on the card, of `memory_limit` */
    _Atomic int64_t honoured; /* the largest booking that borrowers are known to have left, for any tenant */
    _Atomic int64_t waiting_since, whole_since, busy_until, stuck_until;
    _Atomic int64_t time_waited, bytes_out, bytes_in, swaps;
    _Atomic int64_t time_per_gib; /* what its swaps have taken */
    _Atomic uint32_t changes;     /* futex word */
    _Atomic uint32_t displaced;   /* 1 if it had work when it last left the card */
};

enum aq_member_state { AQ_NO_MEMBER, AQ_OPEN, AQ_DRAINING, AQ_DRAINED, AQ_MOVING };

/* The same for the process in the slot of the same number. */
struct aq_member {
    _Atomic int64_t on_host; /* not part of its slot's `held` */
    _Atomic int64_t movable; /* the part of `held` that could leave the card */
    _Atomic int64_t alive_until;
    _Atomic uint32_t wanted_mib; /* for allocations that wait for room */
    _Atomic uint16_t state;
    _Atomic uint16_t waits; /* 1 while a call waits for its memory */
};

struct aq_record {
    struct aq_record_head head;
    _Atomic int64_t memory_limit;
    _Atomic uint32_t cap, slots_used;
    _Atomic int64_t paid_until;    /* when the GPU time used so far will have been earned under the cap */
    _Atomic int64_t charged_until; /* how far holding the turn has been added to the virtual time */
    _Atomic int64_t gpu_time, time_at_gate, refusals, launched_at;
    /* From the agent: NVML's figure less the ledgers', and when that stops counting. */
    _Atomic int64_t correction, correction_until;
    struct aq_claim_tail tail;
    /* GPU time in graphs that were launched below a higher priority, by whether they could stop for it. */
    _Atomic int64_t graph_time_with_doors, graph_time_without_doors;
    struct aq_membership membership;
    uint8_t spare[1016 - 208];
    _Atomic int64_t outside; /* what a tenant that can swap last found on the card beyond all ledgers */
    struct aq_swap_claim swap;
    struct aq_member members[AQ_MEMBERS];
    uint8_t reserved[4096 - 3168 - 16];
    _Atomic int64_t sampled_time; /* from its watcher on one machine: GPU time while the gate was off */
    _Atomic int64_t worked_at;    /* see activity.h */
    struct aq_slot slots[AQ_SLOTS];
    _Atomic uint64_t timeline[AQ_TIMELINE_WORDS];
};

_Static_assert(sizeof(struct aq_record_head) == 64 && sizeof(struct aq_slot) == 64, "stored layout");
_Static_assert(offsetof(struct aq_record, slots) == 4096 && sizeof(struct aq_record) == 102400, "stored layout");
_Static_assert(offsetof(struct aq_record, swap) == 1024 && offsetof(struct aq_record, members) == 1120, "stored layout");

struct aq_record_file {
    int fd;
    struct aq_record *_Atomic record;
    struct aq_slot *_Atomic slot; /* this process's, once it has one */
};

/* Returns NULL, or what is wrong. */
const char *aq_open_record(struct aq_record_file *file, const char *path, bool create);
void aq_close_record(struct aq_record_file *file);
/* Keeps the record in use until this process and its forks have ended or started another program. */
void aq_hold_record(const char *path);
/* The caller keeps other threads out of these three. They may go on using the record that is left. */
void aq_move_to_record(struct aq_record_file *file, struct aq_record_file *fresh);
bool aq_claim_slot(struct aq_record_file *file);
void aq_clear_dead_slots(struct aq_record_file *file);

static inline size_t aq_slots_used(const struct aq_record *record) {
    return (size_t)aq_min(record->slots_used, AQ_SLOTS);
}

/* NULL without a slot, or with one that is too late. */
static inline struct aq_member *aq_own_member(const struct aq_record_file *file) {
    struct aq_record *record = file->record;
    size_t index = ((uintptr_t)file->slot - (uintptr_t)record->slots) / sizeof(struct aq_slot);
    return index < AQ_MEMBERS ? &record->members[index] : NULL;
}

/* For all of the tenant's processes, in bytes. */
struct aq_swapped {
    int64_t movable, on_host;
};
struct aq_swapped aq_tenant_swapped(const struct aq_record *record);

/* Bytes held by all of the tenant's processes. */
int64_t aq_tenant_held(const struct aq_record *record);
/* The same for a reader that may not write to the record, so that dead processes are left out. */
int64_t aq_tenant_held_by_living(const struct aq_record_file *file);

/* False for a file in a GPU's directory that is no record. */
bool aq_tenant_of_record(const char *file_name, char tenant[NAME_MAX + 1]);
bool aq_record_in_use(int fd);

/* The memory of a tenant's living processes, in bytes. */
struct aq_holding {
    int64_t limit, held, managed;
    bool active; /* one of them has a slot */
    struct aq_borrower borrower; /* with nothing booked, unless it can swap */
};
/* For a record that is not trusted. A damaged one holds nothing. A lock does not show through the descriptor that
 * holds it, so `own_slot` names the caller's, or is -1. */
void aq_read_holding(int fd, int64_t own_slot, struct aq_holding *holding);
