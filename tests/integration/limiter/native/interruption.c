/* Preloaded, it raises a signal at the next moment at which the limiter holds a lock in this thread. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>

static __thread int pending;

__attribute__((visibility("default"))) void interrupt_with(int number) { pending = number; }

__attribute__((visibility("default"))) int pthread_mutex_unlock(pthread_mutex_t *mutex) {
    static __typeof__(&pthread_mutex_unlock) next;
    Dl_info caller;
    if (pending && dladdr(__builtin_return_address(0), &caller) && strstr(caller.dli_fname, "libaliquot")) raise(pending);
    if (!next) next = dlsym(RTLD_NEXT, "pthread_mutex_unlock");
    return next(mutex);
}
