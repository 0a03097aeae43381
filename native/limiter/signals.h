/* A handler of ours in place of the default action of signals that end a process.
 *
 * The program reads and sets the default as it would without us. That matters because many, such as Python at Ctrl-C,
 * handle a signal, restore its default and raise it again. */
#pragma once

#include <signal.h>

typedef void aq_handler(int number, siginfo_t *origin, void *context);

/* Call it at most once. The handler runs with all signals blocked. */
void aq_catch_fatal_signals(aq_handler *handler);
/* Takes the signal's real default action. Async-signal-safe. */
void aq_die_by(int number);
