/* What the parts of the gate share. All of it is guarded by the gate's lock, except where it says otherwise. */
#pragma once

#include "door.h"
#include "gate.h"
#include "neighbours.h"
#include "tenant.h"
#include "tuning.h"

/* A run of launches on one stream, between two events. */
struct aq_segment {
    struct aq_segment *next;
    CUevent start, end;
    int64_t opened_at, closed_at; /* on the host's clock */
    int64_t predicted;
    int64_t door_shut_before;
    int launches, doors;
    uint32_t turn;       /* its lane's, when it was opened */
    bool unknown;        /* its one launch has never been timed */
    struct aq_work work; /* the first launch */
};

/* Events belong to a context, and so does the link between its clock and the host's. */
struct aq_timer {
    struct aq_timer *next;
    CUcontext context;
    struct aq_segment *spares;
    CUevent anchor;
    int64_t anchor_time; /* 0 until the anchor has been recorded */
    struct aq_door_handle door;
};

/* One stream. Lanes are reused but never freed, so threads may keep pointers to them. */
struct aq_lane {
    struct aq_lane *next;
    struct aq_gate *gate;
    struct aq_timer *timer; /* NULL while unused */
    CUstream stream;
    const void *thread; /* for a per-thread stream */

    struct aq_segment *open;           /* has its start event */
    struct aq_segment *oldest, *newest; /* have both, and are not yet seen to be finished */
    int64_t queued_work;               /* these: over the closed segments */
    int queued_launches, queued_unknown, queued_own_commands;
    int overdraft, patience_spent;

    int64_t launched_at, progress_at, drains_at;
    int64_t work_since_door;
    _Atomic uint32_t turn; /* the last that the stream was told to wait for; read without the lock */
    bool admitted; /* launches may join the open segment without asking again */
    int closers;   /* threads that are in the driver and will close the open segment */
};

struct aq_gate {
    pthread_mutex_t lock;
    struct aq_gpu *gpu;
    uint64_t id;
    bool on, stopped;
    bool has_neighbours, has_higher, has_equal, has_lower;
    int64_t segment_work; /* a segment closes when it holds this much */

    struct aq_lane *lanes;
    struct aq_timer *timers;
    struct aq_costs costs;
    int64_t launched_at;
    int64_t shared_at; /* when the driver was last seen to slice time between us and others */
    int sharers;

    /* This process's part of the tenant's claim. */
    bool running, overrunning;
    int waiters, pausers; /* threads held for the turn, and for the cap */
    bool ahead;           /* work is queued for our next turn, so the keeper is among the waiters */
    bool behind_equal;    /* what aq_take_turn last found */
    int64_t admitted_at;
    struct {
        int64_t work, launching; /* GPU time launched, and the host's time between those launches */
        bool light;
    } pace;
    int fair_cap; /* for a light tenant among busy equals; else 0 */
    bool has_keeper;
    pthread_cond_t keeper_needed;

    struct aq_snapshot snapshot;
    struct aq_neighbours neighbours; /* has its own lock */
    struct aq_door door;             /* needs none */
};

static inline int aq_cap_in_force(const struct aq_gate *gate) {
    int cap = gate->gpu->cap;
    return gate->fair_cap && (!cap || gate->fair_cap < cap) ? gate->fair_cap : cap;
}

/* Whether the lane's newest work waits for our next turn, and whether all of it does. */
static inline bool aq_is_ahead(const struct aq_lane *lane) { return aq_door_holds(&lane->gate->door, lane->turn); }
static inline bool aq_is_all_ahead(const struct aq_lane *lane) {
    return aq_door_holds(&lane->gate->door, lane->oldest ? lane->oldest->turn : lane->turn);
}

/* lanes.c: streams and their timing. All but aq_find_lane call the driver, with capture relaxed. */
struct aq_lane *aq_find_lane(struct aq_gate *gate, CUcontext context, CUstream stream, const void *thread);
bool aq_open_segment(struct aq_lane *lane, struct aq_work work, int64_t now);
void aq_close_segment(struct aq_lane *lane);
/* Charges an open segment by prediction, where we may not touch its stream. */
void aq_abandon_segment(struct aq_lane *lane);
void aq_harvest(struct aq_gate *gate);
/* The work that was queued ahead can start now, and not before. */
void aq_restart_clocks(struct aq_gate *gate, int64_t now);

/* claim.c: taking, paying for and giving up the turn. */
/* True if the work may go. Otherwise the caller waits on `watch` for up to `*patience`, and asks again. */
bool aq_take_turn(struct aq_gate *gate, int64_t now, struct aq_watch *watch, int64_t *patience);
/* In place of waiting for an equal: true if the work may go now, to wait on the GPU's side for our next turn. */
bool aq_queue_ahead(struct aq_lane *lane, int64_t now);
void aq_note_forced_turn(struct aq_gate *gate, int64_t now);
void aq_charge_holding(struct aq_gate *gate, int64_t now);
void aq_readmit_all(struct aq_gate *gate);
void aq_publish_claim(struct aq_gate *gate, int64_t now, bool announce);
void aq_give_up_turn(struct aq_gate *gate, int64_t now);

/* keeper.c */
/* Unless it runs already. False if it cannot be started. */
bool aq_start_keeper(struct aq_gate *gate);
bool aq_is_stalled(const struct aq_lane *lane, int64_t now);
