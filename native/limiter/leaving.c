#include "leaving.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "compute/gate.h"
#include "draining.h"
#include "mps.h"
#include "process.h"
#include "reach/libc.h"
#include "signals.h"
#include "table.h"

/* Both are in the pipe folder. Whoever keeps the control daemon listens at the first, learns our PID from the kernel,
 * and hangs up once it has called `terminate_client`. We listen at the second: see aliquot/gpu/mps_drain.py. */
#define KEEPER_SOCKET "aliquot-leave"
#define OWN_SOCKET "member-%08x"
#define ANSWER_MILLISECONDS 10000
#define REQUEST_MILLISECONDS 1000
#define LONGEST_ENDING (2 * AQ_DRAIN_TIME + ANSWER_MILLISECONDS * AQ_MS) /* a request may come before the signal */
/* A thread that a signal has interrupted may hold a lock that the drain needs. If so, it goes on after this long. */
#define HANDLER_PATIENCE (500 * AQ_MS)

static struct sockaddr_un keeper = {.sun_family = AF_UNIX}, own = {.sun_family = AF_UNIX};
static pid_t member;
static int listener = -1, signalled = -1;
static _Atomic int ending_by; /* a signal whose handler has returned, or soon may */
static _Atomic uint32_t may_end;
static atomic_bool guarded, has_exited;
static atomic_bool has_status; /* `_exit` has been called, so no signal may change how the process ends */

static void have_work_terminated(void) {
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (connection < 0) return;
    struct pollfd answer = {.fd = connection, .events = POLLIN};
    if (connect(connection, (struct sockaddr *)&keeper, sizeof keeper) == 0)
        while (poll(&answer, 1, ANSWER_MILLISECONDS) < 0 && errno == EINTR) continue;
    close(connection);
}

static bool halt_and_drain(void) {
    if (has_exited) return true;
    for (int device = 0; device < aq_device_count; device++) aq_gate_halt(aq_devices[device]->gate);
    return aq_knows_its_work() && aq_drain_work();
}

static void end_by(int number) {
    if (getpid() == member) unlink(own.sun_path);
    aq_die_by(number);
}

static void answer_request(void) {
    char request;
    struct pollfd caller = {.fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK), .events = POLLIN};
    if (caller.fd < 0) return aq_sleep(100 * AQ_MS); /* the program may be out of descriptors */
    if (poll(&caller, 1, REQUEST_MILLISECONDS) == 1 && read(caller.fd, &request, 1) == 1 && halt_and_drain()) {
        unlink(own.sun_path);
        send(caller.fd, &request, 1, MSG_NOSIGNAL);
    }
    close(caller.fd);
}

static void *await_end(void *unused) {
    struct pollfd both[] = {{.fd = signalled, .events = POLLIN}, {.fd = listener, .events = POLLIN}};
    while (poll(both, AQ_COUNT(both), -1) < 0 || !both[0].revents)
        if (both[1].revents) answer_request();
    if (!halt_and_drain()) have_work_terminated();
    aq_announce_change(&may_end);
    if (ending_by) end_by(ending_by);
    return unused;
}

static bool may_end_within(int64_t duration) {
    for (int64_t until = aq_now() + duration; !may_end && aq_now() < until;)
        aq_wait_for_change(&(struct aq_watch){&may_end, 0}, 1, until - aq_now());
    return may_end;
}

static void leave(int number, siginfo_t *origin, void *unused) {
    (void)unused;
    struct sigaction current;
    /* A program that goes past libc sees this handler. Its own may call ours, and expects nothing of it. */
    if (AQ_NEXT(sigaction)(number, NULL, &current) != 0 || current.sa_sigaction != leave) return;
    if (getpid() != member) return end_by(number);
    int saved = errno;
    /* A program that raises the signal itself, as `abort` does, must not go on. If it has put us back without
     * our flags, we cannot tell. */
    bool raised = !(current.sa_flags & SA_SIGINFO) || origin->si_pid == member;
    while (has_status && raised) pause();
    if (has_status) return;
    if (!raised) ending_by = number;
    if (eventfd_write(signalled, 1) != 0) return end_by(number);
    if (may_end_within(HANDLER_PATIENCE) || raised || aq_drain_is_under_way()) {
        may_end_within(LONGEST_ENDING);
        end_by(number);
    }
    errno = saved;
}

/* PIDs repeat among containers, so the name is drawn. */
static int listen_in(const char *pipes) {
    unsigned name = (unsigned)aq_mix((uint64_t)aq_now() + (uint64_t)member);
    if (snprintf(own.sun_path, sizeof own.sun_path, "%s/" OWN_SOCKET, pipes, name) < (int)sizeof own.sun_path) {
        int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
        if (bind(fd, (struct sockaddr *)&own, sizeof own) == 0 && listen(fd, SOMAXCONN) == 0) return fd;
        close(fd);
    }
    own.sun_path[0] = '\0';
    return -1;
}

void aq_guard_leaving(void) {
    if (member) return;
    member = getpid();
    const char *pipes = getenv(AQ_PIPE_VARIABLE);
    if (pipes) snprintf(keeper.sun_path, sizeof keeper.sun_path, "%s/" KEEPER_SOCKET, pipes);
    if (pipes) listener = listen_in(pipes);
    signalled = eventfd(0, EFD_CLOEXEC);
    guarded = signalled >= 0 && aq_start_thread("aliquot-leave", await_end, NULL);
    /* Signals that it does not handle never end a container's first process. */
    if (guarded && member != 1) aq_catch_fatal_signals(leave);
}

void aq_end_if_signalled(void) {
    if (!ending_by || getpid() != member) return;
    may_end_within(LONGEST_ENDING);
    end_by(ending_by);
}

/* Waiting comes first, because every CUDA call fails once the work has been terminated, and destructors still make some. */
void aq_finish_work(void) {
    if (getpid() != member) return;
    if (aq_knows_its_work() && !aq_drain_work()) {
        have_work_terminated();
        aq_drain_work(); /* its threads must not outlive the driver */
    }
    has_exited = true;
    unlink(own.sun_path);
}

/* For the ends that run no exit handler, such as those of Python's `multiprocessing`. Async-signal-safe. */
AQ_EARLY static void drain_at_last(void) {
    if (!guarded || getpid() != member) return;
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    has_status = true;
    if (eventfd_write(signalled, 1) == 0) may_end_within(LONGEST_ENDING);
    aq_end_if_signalled();
    unlink(own.sun_path);
}

AQ_EXPORTED AQ_EARLY void _exit(int status) {
    drain_at_last();
    AQ_NEXT(_exit)(status);
    __builtin_unreachable();
}

AQ_EXPORTED AQ_EARLY void _Exit(int status) { _exit(status); }

/* This early, so that it runs after the program's own handlers, which may still launch. */
__attribute__((constructor)) static void guard_quick_exit(void) { at_quick_exit(drain_at_last); }
