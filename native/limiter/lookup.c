#include "lookup.h"

#include <dlfcn.h>
#include <string.h>

struct hook {
    const char *name;
    enum aq_library library;
    void *ours;
    const void *real_slot;
};

static const struct hook hooks[] = {
#define HOOK(name, parameters, result) {#name, AQ_CUDA, (void *)name, &aq_cuda.name},
#define STREAM_HOOK(name, suffix, parameters, result) TWIN(name) TWIN(name##suffix)
#define TWIN(name) HOOK(name, , )
#define NVML_HOOK(name, parameters, result) {#name, AQ_NVML, (void *)name, &aq_nvml.name},
#include "hooks.def"
};

static void *real_of(const struct hook *hook) {
    void *real;
    memcpy(&real, hook->real_slot, sizeof real);
    return real;
}

CUresult aq_substitute(CUresult status, void **function) {
    if (status != CUDA_SUCCESS || !function || !*function) return status;
    for (const struct hook *hook = hooks; hook < hooks + AQ_COUNT(hooks); hook++)
        if (hook->library == AQ_CUDA && real_of(hook) == *function) {
            *function = hook->ours;
            break;
        }
    return status;
}

/* Answers a lookup of a hooked name. False leaves it to glibc, as if we were not there. */
static __attribute__((noinline)) bool answer(void *handle, const char *name, void **result) {
    const struct hook *hook = hooks;
    while (strcmp(hook->name, name) != 0)
        if (++hook == hooks + AQ_COUNT(hooks)) return false;

    void *real = aq_bind_library(hook->library, false) ? real_of(hook) : NULL;
    bool by_scope = handle == RTLD_DEFAULT || handle == RTLD_NEXT;
    if (by_scope && real) return false; /* the search finds our export first, as the linker's would */
    *result = aq_real_dlsym()(handle == RTLD_NEXT ? RTLD_DEFAULT : handle, name);
    if (*result == hook->ours && !real)
        *result = aq_real_dlsym()(RTLD_NEXT, name); /* our export must not make a driver seem present */
    else if (*result && *result == real)
        *result = hook->ours;
    return !(handle == RTLD_NEXT && *result);
}

#if defined(__clang__)
#define TAIL_CALL __attribute__((musttail))
#else
#define TAIL_CALL /* GCC makes one at -O2 */
#endif

__attribute__((visibility("default"), no_sanitize("address", "thread"))) void *dlsym(void *handle, const char *name) {
    if ((name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'v')) {
        void *result;
        if (answer(handle, name, &result)) return result;
    }
    /* glibc works out what RTLD_NEXT and RTLD_DEFAULT mean from the return address, so that has to
     * stay the caller's. */
    TAIL_CALL return aq_real_dlsym()(handle, name);
}
