#include "os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Newer than the oldest glibc's headers. The numbers are the same on x86-64 and arm64. */
enum { GET_OPEN_FILE_LOCK = 36, SET_OPEN_FILE_LOCK = 37, SYSCALL_FUTEX_WAITV = 449, WORD_OF_32_BITS = 2 };

static struct timespec timespec_of(int64_t time) {
    return (struct timespec){.tv_sec = time / AQ_SECOND, .tv_nsec = time % AQ_SECOND};
}

static int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * AQ_SECOND + time.tv_nsec;
}

int64_t aq_now(void) { return read_clock(CLOCK_MONOTONIC); }

int64_t aq_roughly_now(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

int64_t aq_wall_clock_offset(void) { return read_clock(CLOCK_REALTIME) - aq_now(); }

void aq_sleep(int64_t duration) {
    /* The raw call is no cancellation point, so a cancelled thread cannot leave our state half changed. */
    struct timespec time = timespec_of(aq_max(duration, 0));
    syscall(SYS_nanosleep, &time, NULL);
}

static bool wait_ended_normally(long result) {
    return result >= 0 || errno == EAGAIN || errno == ETIMEDOUT || errno == EINTR;
}

static bool wait_for_any(const struct aq_watch *watches, size_t count, int64_t duration) {
    struct {
        uint64_t value, address;
        uint32_t flags, reserved;
    } waiters[AQ_MAX_WATCHES] = {0};
    for (size_t i = 0; i < count; i++) {
        waiters[i].value = watches[i].seen;
        waiters[i].address = (uintptr_t)watches[i].word;
        waiters[i].flags = WORD_OF_32_BITS;
    }
    struct timespec deadline = timespec_of(aq_now() + duration);
    return wait_ended_normally(syscall(SYSCALL_FUTEX_WAITV, waiters, count, 0, &deadline, CLOCK_MONOTONIC));
}

void aq_wait_for_change(const struct aq_watch *watches, size_t count, int64_t duration) {
    const int64_t poll_interval = 150 * AQ_US; /* well within the time that a higher priority waits for a door to shut */
    duration = aq_max(duration, 0);
    if (count == 0) {
        aq_sleep(duration);
        return;
    }
    if (count > 1) {
        if (wait_for_any(watches, count, duration)) return;
        duration = aq_min(duration, poll_interval); /* before Linux 5.16 a thread can watch one word only */
    }
    struct timespec timeout = timespec_of(duration);
    if (!wait_ended_normally(syscall(SYS_futex, watches->word, FUTEX_WAIT, watches->seen, &timeout, NULL, 0)))
        aq_sleep(aq_min(duration, poll_interval));
}

void aq_wake_watchers(const void *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

void aq_announce_change(_Atomic uint32_t *word) {
    atomic_fetch_add(word, 1);
    aq_wake_watchers(word);
}

struct thread_start {
    const char *name;
    void *(*body)(void *);
    void *argument;
};

static void *run_thread(void *argument) {
    struct thread_start start = *(struct thread_start *)argument;
    free(argument);
    prctl(PR_SET_NAME, start.name);
    prctl(PR_SET_TIMERSLACK, 1000UL);
    return start.body(start.argument);
}

bool aq_start_thread(const char *name, void *(*body)(void *), void *argument) {
    struct thread_start *start = malloc(sizeof *start);
    if (!start) return false;
    *start = (struct thread_start){name, body, argument};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run_thread, start) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started)
        pthread_detach(thread);
    else
        free(start);
    return started;
}

void aq_spin_for_lock(pthread_mutex_t *mutex) {
    for (int64_t give_up = 0; pthread_mutex_trylock(mutex) != 0;) {
        int64_t now = aq_now();
        give_up = give_up ?: now + 30 * AQ_US;
        if (now < give_up) continue;
        pthread_mutex_lock(mutex);
        return;
    }
}

bool aq_lock_within(pthread_mutex_t *mutex, int64_t duration) {
    struct timespec deadline = timespec_of(read_clock(CLOCK_REALTIME) + duration);
    return pthread_mutex_timedlock(mutex, &deadline) == 0;
}

static struct flock byte_range(short type, int64_t offset, int64_t length) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = offset, .l_len = length};
}

bool aq_try_lock_byte(int fd, int64_t offset) {
    struct flock range = byte_range(F_WRLCK, offset, 1);
    return fcntl(fd, SET_OPEN_FILE_LOCK, &range) == 0;
}

void aq_unlock_byte(int fd, int64_t offset) {
    struct flock range = byte_range(F_UNLCK, offset, 1);
    fcntl(fd, SET_OPEN_FILE_LOCK, &range);
}

bool aq_share_byte(int fd, int64_t offset) {
    struct flock range = byte_range(F_RDLCK, offset, 1);
    return fcntl(fd, SET_OPEN_FILE_LOCK, &range) == 0;
}

static bool would_conflict(int fd, struct flock range) {
    return fcntl(fd, GET_OPEN_FILE_LOCK, &range) == 0 && range.l_type != F_UNLCK;
}

bool aq_locked_by_another(int fd, int64_t offset, int64_t length) {
    return would_conflict(fd, byte_range(F_RDLCK, offset, length));
}

bool aq_shared_or_locked(int fd, int64_t offset, int64_t length) {
    return would_conflict(fd, byte_range(F_WRLCK, offset, length));
}

void aq_notice(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "aliquot: %s\n", text);
}
