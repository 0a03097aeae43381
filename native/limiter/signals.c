#include "signals.h"

#include <stdatomic.h>

#include "os.h"
#include "reach/libc.h"

/* Not those of a crash, after which nothing in the process can be trusted. */
static const int fatal[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE, SIGXCPU};
static struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
static const struct sigaction by_default = {.sa_handler = SIG_DFL};
static atomic_bool catching;
static aq_handler *_Atomic one_shots[NSIG]; /* the program's handlers with SA_RESETHAND */

AQ_EARLY static bool is_caught(int number) {
    for (size_t i = 0; catching && i < AQ_COUNT(fatal); i++)
        if (fatal[i] == number) return true;
    return false;
}

/* The kernel has just restored the real default, without a call that we could see. */
static void run_one_shot(int number, siginfo_t *origin, void *context) {
    AQ_NEXT(sigaction)(number, &ours, NULL);
    one_shots[number](number, origin, context);
}

static bool is_one_shot(const struct sigaction *action) {
    return action->sa_flags & SA_RESETHAND && action->sa_handler != SIG_IGN && action->sa_sigaction != run_one_shot;
}

AQ_EXPORTED AQ_EARLY int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!is_caught(number)) return AQ_NEXT(sigaction)(number, action, old);
    aq_handler *one_shot = one_shots[number];
    struct sigaction wrapped;
    if (action && action->sa_handler == SIG_DFL) {
        action = &ours;
    } else if (action && is_one_shot(action)) {
        one_shots[number] = action->sa_sigaction;
        wrapped = *action;
        wrapped.sa_sigaction = run_one_shot;
        action = &wrapped;
    }
    if (AQ_NEXT(sigaction)(number, action, old) != 0) return -1;
    if (old && old->sa_sigaction == ours.sa_sigaction) *old = by_default;
    if (old && old->sa_sigaction == run_one_shot) old->sa_sigaction = one_shot;
    return 0;
}

/* libc sets the program's handlers, since it alone knows what `siginterrupt` has asked for. */
AQ_EXPORTED AQ_EARLY sighandler_t signal(int number, sighandler_t handler) {
    if (!is_caught(number)) return AQ_NEXT(signal)(number, handler);
    struct sigaction old;
    if (sigaction(number, handler == SIG_DFL ? &by_default : NULL, &old) != 0) return SIG_ERR;
    return handler == SIG_DFL || AQ_NEXT(signal)(number, handler) != SIG_ERR ? old.sa_handler : SIG_ERR;
}

/* What `signal` becomes in strict ISO C. */
AQ_EXPORTED AQ_EARLY sighandler_t __sysv_signal(int number, sighandler_t handler) {
    if (!is_caught(number)) return AQ_NEXT(__sysv_signal)(number, handler);
    struct sigaction old, action = {.sa_handler = handler, .sa_flags = SA_RESETHAND | SA_NODEFER};
    return sigaction(number, &action, &old) == 0 ? old.sa_handler : SIG_ERR;
}

void aq_catch_fatal_signals(aq_handler *handler) {
    ours.sa_sigaction = handler;
    sigfillset(&ours.sa_mask);
    catching = true;
    struct sigaction current;
    for (size_t i = 0; i < AQ_COUNT(fatal); i++)
        if (sigaction(fatal[i], NULL, &current) == 0 && (current.sa_handler == SIG_DFL || is_one_shot(&current)))
            sigaction(fatal[i], &current, NULL);
}

void aq_die_by(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    AQ_NEXT(sigaction)(number, &by_default, NULL);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
}
