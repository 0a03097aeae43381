#include "signals.h"

#include <stdatomic.h>

#include "os.h"
#include "reach/libc.h"

/* Not those of a crash, after which nothing in the process can be trusted. */
static const int fatal[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE, SIGXCPU};
static struct sigaction ours = {.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
static const struct sigaction by_default = {.sa_handler = SIG_DFL};
static atomic_bool catching;

AQ_EARLY static bool is_caught(int number) {
    for (size_t i = 0; catching && i < AQ_COUNT(fatal); i++)
        if (fatal[i] == number) return true;
    return false;
}

AQ_EXPORTED AQ_EARLY int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!is_caught(number)) return AQ_NEXT(sigaction)(number, action, old);
    int result = AQ_NEXT(sigaction)(number, action && action->sa_handler == SIG_DFL ? &ours : action, old);
    if (result == 0 && old && old->sa_sigaction == ours.sa_sigaction) *old = by_default;
    return result;
}

AQ_EXPORTED AQ_EARLY sighandler_t signal(int number, sighandler_t handler) {
    if (!is_caught(number)) return AQ_NEXT(signal)(number, handler);
    struct sigaction old;
    if (handler == SIG_DFL) return sigaction(number, &by_default, &old) == 0 ? old.sa_handler : SIG_ERR;
    old.sa_handler = AQ_NEXT(signal)(number, handler);
    return old.sa_handler == ours.sa_handler ? SIG_DFL : old.sa_handler;
}

void aq_catch_fatal_signals(void (*handler)(int, siginfo_t *, void *)) {
    ours.sa_sigaction = handler;
    sigfillset(&ours.sa_mask);
    catching = true;
    struct sigaction current;
    for (size_t i = 0; i < AQ_COUNT(fatal); i++)
        if (sigaction(fatal[i], NULL, &current) == 0 && current.sa_handler == SIG_DFL) sigaction(fatal[i], &current, NULL);
}

void aq_die_by(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    AQ_NEXT(sigaction)(number, &by_default, NULL);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
}
