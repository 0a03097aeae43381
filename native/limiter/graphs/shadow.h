/* What we keep beside one of the program's executable graphs. */
#pragma once

#include "hooks.h"
#include "splice.h"
#include "table.h"

/* The executable graph with doors. */
struct aq_copy {
    CUgraphExec exec;
    CUgraph graph; /* what it was instantiated from, which names its nodes */
    bool stale;    /* the program has changed its own graph since */
    struct aq_doors doors;
    _Atomic int64_t bytes; /* charged for it */
};

/* Guarded by its lock, except for what is atomic or never changes. */
struct aq_shadow {
    pthread_mutex_t lock;
    struct aq_gpu *gpu;
    CUcontext context;
    uint64_t flags;
    atomic_bool orphaned; /* its context has ended, and our handles may have ended with it */

    /* While it has a loan, it has no clones. What is inside the loan is guarded by the loans' lock. */
    bool has_loan;
    struct {
        CUgraph graph; /* the program's own, unchanged since instantiation; NULL once the loan has ended */
        CUgraph kept;  /* what that left us */
    } loan;

    /* Clones, without doors. The program's node handles lead to those of `first`, which is the graph as at
     * instantiation. `current` does what the program's graph does now, and is `first` until that is
     * updated as a whole. Either is NULL where it could not be kept. */
    CUgraph first, current;
    struct aq_table pairs;    /* from nodes of `first` to those of `current`, where these differ */
    struct aq_table disabled; /* nodes of `first` */
    bool forsaken;            /* no update can bring `current` back */

    struct aq_extent extent; /* zero until it is first needed */
    struct aq_copy copy;
    int64_t next_build_at, build_pause;

    /* From the last look at the gate. */
    bool below_higher;
    int64_t cost; /* 0 until the graph has been timed */

    /* The driver orders the launches of one executable graph. Between two of them, we have to. */
    struct {
        enum { AQ_NEVER, AQ_ORIGINAL, AQ_COPY, AQ_EARLIER_COPY } what;
        unsigned long long stream_id;
        bool has_stream_id;
        bool marked; /* `mark` was recorded behind it */
    } last_launch;
    CUevent mark;
};

extern _Atomic int aq_shadow_count, aq_copy_count;
extern atomic_bool aq_graphs_may_change_unseen;

/* shadows.c. All that follows calls the driver, with the shadow locked and capture relaxed. */
/* NULL for a graph that has no shadow. */
struct aq_shadow *aq_lock_shadow(CUgraphExec exec);

/* loans.c */
/* False if the graph has to be cloned at once. */
bool aq_borrow(struct aq_shadow *shadow, CUgraph graph);
/* Ends the shadow's loan, if it has one, and makes what that leaves its clones. */
void aq_settle_loan(struct aq_shadow *shadow, bool wanted);

/* pairs.c */
CUgraphNode aq_node_in_current(struct aq_shadow *shadow, CUgraphNode in_first);
/* The node of `graph`, which is a clone of `current`, for one of `first`. NULL if it cannot be told. */
CUgraphNode aq_node_in(struct aq_shadow *shadow, CUgraph graph, CUgraphNode in_first);

/* copies.c */
/* Builds, refreshes or drops the copy, to suit the graph's cost, unless another thread is stuck (queuing.h). */
void aq_fit_copy(struct aq_shadow *shadow);
void aq_drop_copy(struct aq_shadow *shadow);
/* Runs the program's own graph from now on, or until that is updated as a whole. */
void aq_drop_clones(struct aq_shadow *shadow);
void aq_forsake(struct aq_shadow *shadow);
/* For one that did not fit or work, so that the next attempt has to wait. */
void aq_put_off_copy(struct aq_shadow *shadow);
/* The part of a launch's cost in which it can stop for a higher priority. */
int64_t aq_cost_with_doors(const struct aq_shadow *shadow, bool as_copy);
/* True on a thread that is asking for a copy's memory, for which no other copy should go. */
extern __thread bool aq_building_copy;

/* gate_view.c */
void aq_look_at_gate(struct aq_shadow *shadow, CUgraphExec exec);
/* The door's words, as the shadow's context addresses them. 0 where it cannot have doors. */
CUdeviceptr aq_door_of(const struct aq_shadow *shadow);
