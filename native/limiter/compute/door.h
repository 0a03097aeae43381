/* The door stops work that is already queued on the GPU when a higher priority wants it.
 *
 * Every so often a stream is told to wait until a word in our own memory is zero. The doorman
 * sets and clears that word.
 *
 * A stream also knocks, by writing the next word, when it reaches a door. The higher priority holds its
 * launch back until then. Were it to launch at once, the driver might suspend our kernel halfway, and
 * would then interrupt the urgent work one time slice later to finish it.
 *
 * A third word counts turns. Work that is launched between two of them waits there for the next. */
#pragma once

#include "neighbours.h"
#include "tenant.h"

enum { AQ_DOOR_WORDS = 4, AQ_DOOR_PAGE = 65536 }; /* each context needs a page of its own, of the largest size */

enum { AQ_DOOR_SHUT, AQ_DOOR_KNOCKED, AQ_DOOR_TURN }; /* the words on each page */

struct aq_door {
    struct aq_gpu *gpu;
    uint64_t id;
    struct aq_neighbours *neighbours;
    char *pages;
    bool taken[AQ_DOOR_WORDS];
    atomic_bool has_doorman, stays_open;
    /* Total time shut. While shut, it holds that total less the current time, which is negative. */
    _Atomic int64_t time_shut;
    _Atomic uint32_t turn_wanted, openings;
    _Atomic int64_t keeper_due_at;
    /* For how much longer it must be open before the work that last stood at it can be taken to have passed. */
    _Atomic int64_t in_doubt;
    int64_t opened_at;
};

struct aq_door_handle {
    CUdeviceptr address;
    bool *taken;
    bool unavailable;
};

static inline _Atomic uint32_t *aq_door_words(const struct aq_door *door, int page) {
    return (_Atomic uint32_t *)(door->pages + page * AQ_DOOR_PAGE);
}

/* For the doorman alone. Shutting it waits a moment for running work to come up to it. */
void aq_door_set_shut(struct aq_door *door, struct aq_record_head *head, bool shut, int64_t now);
/* False if the driver cannot do it after all. */
bool aq_door_place(const struct aq_door_handle *handle, CUstream stream);
void aq_door_release(struct aq_door_handle *handle);

/* Makes the stream wait for that turn. False if the driver refuses. */
bool aq_door_place_turn(struct aq_door_handle *handle, CUstream stream, uint32_t turn);
bool aq_door_awaits_turn(const struct aq_door *door);
void aq_door_begin_turn(struct aq_door *door);

static inline bool aq_door_holds(const struct aq_door *door, uint32_t turn) {
    return turn == door->turn_wanted && aq_door_awaits_turn(door);
}

static inline bool aq_door_is_shut(const struct aq_door *door) { return door->time_shut < 0; }

/* Whether it is shut and work has come up to it. */
bool aq_door_stops_work(const struct aq_door *door);

static inline int64_t aq_door_time_shut(const struct aq_door *door, int64_t now) {
    int64_t total = door->time_shut;
    return total < 0 ? total + now : total;
}
