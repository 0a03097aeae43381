/* The functions of libc that the limiter stands in front of. */
#pragma once

#include <dlfcn.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "symbols.h"

#define AQ_LIBC_HOOKS(HOOK)                                                                                  \
    HOOK(dlsym) HOOK(dlvsym) HOOK(dlopen) HOOK(dlmopen) HOOK(dl_iterate_phdr)                                \
    HOOK(execve) HOOK(execv) HOOK(execvp) HOOK(execvpe) HOOK(execl) HOOK(execle) HOOK(execlp) HOOK(fexecve)  \
    HOOK(posix_spawn) HOOK(posix_spawnp) HOOK(system) HOOK(popen) HOOK(sigaction) HOOK(signal)               \
    HOOK(__sysv_signal) HOOK(_exit) HOOK(_Exit)

#define AQ_LIBC_NUMBER(name) AQ_LIBC_##name,
enum aq_libc_hook { AQ_LIBC_HOOKS(AQ_LIBC_NUMBER) AQ_LIBC_HOOK_COUNT };

/* The function that the program would have called without us: another library's, or else glibc's.
 * Async-signal-safe once the limiter's constructor has run. */
#define AQ_NEXT(name) ((__typeof__(&name))aq_libc_function(AQ_LIBC_##name, false))
#define AQ_GLIBC(name) ((__typeof__(&name))aq_libc_function(AQ_LIBC_##name, true))
void *aq_libc_function(enum aq_libc_hook hook, bool of_glibc);

/* Makes lookups that go straight to glibc find our hooks too. Its dlsym becomes `last_dlsym`, which must
 * call no other library's. False if the system forbids it. */
bool aq_redirect_libc(void *last_dlsym);

/* Our hook if `function` is glibc's `name`, or else NULL. */
void *aq_libc_hook_in_place_of(const char *name, const void *function);
/* Whether the path is that of a part of glibc which has functions that we stand in front of. */
bool aq_names_glibc(const char *path);

/* False for an instance of the limiter in a namespace of dlmopen. */
bool aq_in_base_namespace(void);

/* Goes before the first thread. In a namespace of dlmopen, the program's own libc does not learn of our threads,
 * and since glibc 2.34 would go on taking the loader's lock as if it had none, which can hang. */
void aq_announce_threads(void);

/* glibc takes the search path, the namespace and the meaning of RTLD_NEXT from the return address, so that
 * has to stay the caller's. */
#if defined(__clang__)
#define AQ_TAIL_CALL __attribute__((musttail))
#else
#define AQ_TAIL_CALL /* GCC makes one at -O2 */
#endif
