/* What this process knows about one of its GPUs. Each part belongs to the module that its comment names. */
#pragma once

#include "driver.h"
#include "grant.h"
#include "marks.h"
#include "record.h"

/* More than any card has. */
#define AQ_NO_LIMIT ((int64_t)1 << 50)

/* memory/promises.h: the list, and its sums in bytes. */
struct aq_promises {
    struct aq_promise *largest;
    int64_t plain, managed;
};

/* memory/ledger.h */
struct aq_ledger {
    pthread_mutex_t lock; /* never held across a call into the driver */
    int64_t tracked;      /* what the hooks have seen the driver take */
    int64_t managed;      /* which NVML leaves out */
    int64_t pending;      /* reserved for allocations under way */
    int64_t unexplained;  /* NVML's figure less `tracked`, when last settled */
    int64_t turnover;     /* all bytes ever charged or credited; shows that a reading of NVML went stale */
    int64_t settled_turnover, settled_tracked;
    struct aq_promises promises;
    _Atomic int64_t movable, on_host; /* the part of all that which can be swapped out, and what is */
    atomic_bool may_have_grown;
    atomic_bool refusal_reported;
};

/* room.h: what one look leaves for the next, because it is slow to find out. */
struct aq_room_memo {
    pthread_mutex_t lock;
    uint64_t listing; /* sums up the GPU's directory as it was when the marks were found */
    size_t mark_count;
    struct aq_mark marks[AQ_MAX_MARKS];
    int64_t capacity, outside, measured_at;
    bool any_absent; /* a neighbour's record charges memory that a checkpoint has taken off the card */
    _Atomic int64_t withheld; /* AQ_NO_LIMIT less the last allowance */
};

/* tenant.h */
struct aq_gpu {
    char uuid[AQ_UUID_SIZE];
    char directory[PATH_MAX];
    int index; /* as the tenant counts its GPUs */
    struct aq_record_file file;
    struct aq_room_memo room;

    /* The share. It changes when the grant file does. */
    _Atomic int64_t memory_limit; /* AQ_NO_LIMIT for none */
    _Atomic int64_t booked;       /* the same, less what may have to be swapped out; 0 for none */
    atomic_bool swaps;            /* it has, or has had, a limit above its booking */
    atomic_bool unbooked;         /* it has booked no memory, so room.h binds it as well */
    _Atomic int percent, cap, priority;
    _Atomic uint64_t group; /* as in the grant, or 0 if this process is no client of the MPS server */
    atomic_bool mps_absent;

    /* Set by cuInit. */
    CUdevice device;
    struct aq_ledger ledger;
    struct aq_gate *gate;
    _Atomic int64_t wanted; /* swap/loans.h */
};
