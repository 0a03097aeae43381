/* What the parts of the gate share. All of it is guarded by the gate's lock, except where it says otherwise. */
#pragma once

#include "beats.h"
#include "costs.h"
#include "door.h"
#include "gaps.h"
#include "groups.h"
#include "neighbours.h"
#include "pace.h"
#include "tenant.h"
#include "tuning.h"

/* A run of launches on one stream, between two events. */
struct aq_segment {
    struct aq_segment *next;
    CUevent start, end;
    int64_t opened_at, closed_at; /* on the host's clock */
    int64_t recording;            /* how much of that time went into recording the events */
    int64_t predicted;
    int64_t worth; /* of its launches after the first, see groups.h */
    int64_t door_shut_before;
    int64_t stood, stood_from; /* for how long a graph has been seen at a door, and from when */
    int launches, doors;
    uint32_t turn;       /* its lane's, when it was opened */
    bool unknown;        /* its one launch has never been timed */
    struct aq_work work; /* the first launch */

    /* Its events take no time stamps, so the host watches them. See timing.h. */
    bool polled, started;
    int64_t not_started_at, not_finished_at;
};

/* Events belong to a context, and so does the link between its clock and the host's. */
struct aq_timer {
    struct aq_timer *next;
    CUcontext context;
    struct aq_segment *spares[2]; /* by `polled` */
    int spare_counts[2];
    CUevent anchor;
    int64_t anchor_time; /* 0 until the anchor has been recorded */
    int queues;          /* that the hardware has for the context's streams */
    int64_t polled_until;
    struct aq_door_handle door;
};

/* One stream. Lanes are reused but never freed, so threads may keep pointers to them. */
struct aq_lane {
    struct aq_lane *next;
    struct aq_gate *gate;
    struct aq_timer *timer; /* NULL while unused */
    CUstream stream;
    const void *thread; /* for a per-thread stream */
    bool enqueuing;     /* a thread has let go of the lock to add to the stream; nobody else may meanwhile */

    struct aq_segment *open;           /* has its start event */
    struct aq_segment *oldest, *newest; /* have both, and are not yet seen to be finished */
    int64_t queued_work;               /* these: over the closed segments */
    int queued_launches, queued_unknown, queued_own_commands;
    int overdraft, patience_spent;

    int64_t launched_at, progress_at, drains_at, finished_at;
    int64_t work_since_door;
    _Atomic uint32_t turn; /* the last that the stream was told to wait for; read without the lock */
    bool admitted;    /* launches may join the open segment without asking again */
    int closers;      /* threads that are in the driver and will close the open segment */
    bool behind_bus;  /* the last thing that it was given is a long copy over the bus */

    /* See delays.h. */
    struct aq_delays {
        bool wanted;
        struct aq_segment *oldest, *newest;
        int64_t placed, measured, first; /* counts, which go on when the lane is reused */
        int64_t *totals;                 /* a ring: the sum of all delays before the nth */
    } delays;
};

enum { AQ_MOST_CONTEXTS = 64 };

struct aq_gate {
    pthread_mutex_t lock;
    struct aq_gpu *gpu;
    uint64_t id;
    bool on, stopped;
    atomic_bool halted; /* set without the lock */
    bool has_neighbours, has_higher, has_equal, has_lower;
    int64_t segment_work; /* a segment closes when it holds this much */

    /* Every launch writes these, so they lie together. */
    int64_t launched_at;
    struct aq_pace pace;
    struct aq_gaps gaps;

    struct aq_lane *lanes;
    struct aq_timer *timers;
    struct aq_costs costs;
    struct aq_table events; /* where the program last recorded each of its own */
    int64_t shared_at; /* when the driver was last seen to slice time between us and others */
    int sharers;
    int64_t bus_busy_until; /* at the latest, with our copies */

    struct aq_beats beats;
    int64_t paused_until; /* for the cap */

    /* This process's part of the tenant's claim. */
    bool running, overrunning;
    int waiters, pausers; /* threads held for the turn, and for the cap */
    bool ahead;           /* work is queued for our next turn, so the keeper is among the waiters */
    bool on_floor;        /* the turn was taken to make up the booked percent */
    bool among_brief;     /* it is brief, like all its busy equals */
    int64_t admitted_at;
    int64_t stood_at, shut_by_then; /* the keeper's last look, if work stood at the door; else 0 */
    int64_t work_finished; /* since holding the turn was last charged */
    struct aq_fair_part fair; /* for a light tenant among busy equals; else 0 */
    bool crowded; /* others of its group are at work, and the driver slices no time between members */
    struct aq_lot lot;
    bool has_keeper;
    pthread_cond_t keeper_needed;

    struct aq_snapshot snapshot;
    struct aq_neighbours neighbours; /* has its own lock */
    struct aq_door door;             /* needs none */
    _Atomic(CUcontext) contexts[AQ_MOST_CONTEXTS]; /* the timers', up to a null, for readers without the lock */
};

static inline int aq_cap_in_force(const struct aq_gate *gate) {
    int cap = gate->gpu->cap, fair = gate->fair.percent;
    return fair && (!cap || fair < cap) ? fair : cap;
}

/* Whether the lane's newest work waits for our next turn, and whether all of it does. */
static inline bool aq_is_ahead(const struct aq_lane *lane) { return aq_door_holds(&lane->gate->door, lane->turn); }
static inline bool aq_is_all_ahead(const struct aq_lane *lane) {
    return aq_door_holds(&lane->gate->door, lane->oldest ? lane->oldest->turn : lane->turn);
}

/* Whether short gaps in our work would let in a tenant that has to wait for all of it. */
static inline bool aq_holds_gaps(const struct aq_gate *gate) { return gate->has_lower || gate->on_floor || gate->among_brief; }

/* When our work ended, or is expected to. */
static inline int64_t aq_idle_since(const struct aq_gate *gate) {
    int64_t since = gate->launched_at;
    for (const struct aq_lane *lane = gate->lanes; lane; lane = lane->next) since = aq_max(since, lane->drains_at);
    return since;
}
