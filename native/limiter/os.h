/* Every use of the operating system that is not plain file access. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define AQ_MIB ((int64_t)1 << 20)
#define AQ_US ((int64_t)1000)
#define AQ_MS (1000 * AQ_US)
#define AQ_SECOND (1000 * AQ_MS)
#define AQ_COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Keeps a function out of the path that every launch or allocation takes, which then need not save registers for it. */
#define AQ_RARE __attribute__((cold, noinline))
#define AQ_SELDOM(condition) __builtin_expect(condition, false)
/* Declares a variable that such a path reads, so that it is addressed directly. */
#define AQ_HOT extern __attribute__((visibility("hidden")))

static inline int64_t aq_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t aq_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t aq_clamp(int64_t value, int64_t low, int64_t high) {
    return aq_max(low, aq_min(value, high));
}

/* Rounds up, and makes absurd sizes merely too large. */
static inline int64_t aq_round_up(uint64_t size, int64_t unit) {
    const uint64_t absurd = (uint64_t)1 << 49;
    return ((int64_t)(size < absurd ? size : absurd) + unit - 1) / unit * unit;
}

/* Nanoseconds on the monotonic clock, which all tenants of a node share. */
int64_t aq_now(void);
/* The same, up to one timer tick behind and several times cheaper. */
int64_t aq_roughly_now(void);
/* The wall clock, which machines share, less that one. */
int64_t aq_wall_clock_offset(void);
void aq_sleep(int64_t duration);

/* A futex word in a shared mapping and the value last seen there. Only the kernel reads it, so a
 * file that shrinks under the mapping gives an error and no SIGBUS. */
struct aq_watch {
    const void *word;
    uint32_t seen;
};
enum { AQ_MAX_WATCHES = 32 };

/* Returns when one of the words changes, and after `duration` at the latest. */
void aq_wait_for_change(const struct aq_watch *watches, size_t count, int64_t duration);
void aq_announce_change(_Atomic uint32_t *word);
/* For a word that we may not change. One who is just about to wait misses this. */
void aq_wake_watchers(const void *word);

/* Starts a detached thread that takes none of the program's signals and wakes on time. */
bool aq_start_thread(const char *name, void *(*body)(void *), void *argument);
AQ_RARE void aq_spin_for_lock(pthread_mutex_t *mutex);
/* For a lock that is held only briefly: being put to sleep for it would cost more than a launch. */
static inline void aq_lock_eagerly(pthread_mutex_t *mutex) {
    if (pthread_mutex_trylock(mutex) != 0) aq_spin_for_lock(mutex);
}
bool aq_lock_within(pthread_mutex_t *mutex, int64_t duration);

/* Locks that belong to an open file: the kernel drops them when its last holder is gone. */
bool aq_try_lock_byte(int fd, int64_t offset);
void aq_unlock_byte(int fd, int64_t offset);
bool aq_locked_by_another(int fd, int64_t offset, int64_t length);
/* A lock that many can hold, and that aq_locked_by_another does not see. */
bool aq_share_byte(int fd, int64_t offset);
bool aq_shared_or_locked(int fd, int64_t offset, int64_t length);

/* One line on standard error. */
void aq_notice(const char *format, ...) __attribute__((format(printf, 1, 2)));
