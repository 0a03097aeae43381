#include "libc.h"

#include <pthread.h>
#include <string.h>

#define NAME(name) #name,
#define OURS(name) (void *)name,
static const char *const names[] = {AQ_LIBC_HOOKS(NAME)};
static void *const ours[] = {AQ_LIBC_HOOKS(OURS)};

/* Before glibc 2.34, the loader's functions are in a library of their own. */
AQ_EARLY static bool is_glibc(const struct link_map *library) {
    return aq_function_in(library, "gnu_get_libc_version") || aq_function_in(library, "dlinfo");
}

/* glibc is among the libraries that are never unloaded, and the search ends there, so it needs no lock. */
AQ_EARLY static const struct link_map *library_with(const char *name, bool of_glibc) {
    const struct link_map *own = aq_own_library(), *first = own, *glibc;
    while (first->l_prev) first = first->l_prev;
    for (glibc = first; !aq_function_in(glibc, name) || !is_glibc(glibc);) glibc = glibc->l_next;
    bool behind_us = false;
    for (const struct link_map *library = first; !of_glibc && library != glibc; library = library->l_next) {
        if (behind_us && aq_function_in(library, name)) return library;
        behind_us |= library == own;
    }
    return glibc;
}

AQ_EARLY void *aq_libc_function(enum aq_libc_hook hook, bool of_glibc) {
    static void *cache[AQ_LIBC_HOOK_COUNT][2];
    void **slot = &cache[hook][of_glibc], *known = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
    if (known) return known;
    void *found = aq_function_in(library_with(names[hook], of_glibc), names[hook]);
    /* The first answer stands: a later one may come from a table that has been redirected. */
    return __atomic_compare_exchange_n(slot, &known, found, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE) ? found : known;
}

bool aq_redirect_libc(void *last_dlsym) {
    static bool done;
    if (__atomic_load_n(&done, __ATOMIC_ACQUIRE)) return true;
    for (enum aq_libc_hook hook = 0; hook < AQ_LIBC_HOOK_COUNT; hook++) {
        /* A library between us and glibc would look up glibc's function, get ours, and be called again. */
        bool last = aq_libc_function(hook, false) == aq_libc_function(hook, true);
        void *replacement = hook == AQ_LIBC_dlsym ? last_dlsym : last ? ours[hook] : NULL;
        if (replacement && !aq_redirect(library_with(names[hook], true), names[hook], replacement)) return false;
    }
    __atomic_store_n(&done, true, __ATOMIC_RELEASE);
    return true;
}

void *aq_libc_hook_in_place_of(const char *name, const void *function) {
    for (enum aq_libc_hook hook = 0; hook < AQ_LIBC_HOOK_COUNT; hook++)
        if (function == aq_libc_function(hook, true) && strcmp(name, names[hook]) == 0) return ours[hook];
    return NULL;
}

bool aq_names_glibc(const char *path) {
    return aq_file_is(path, "libc.so") || aq_file_is(path, "libdl.so") || aq_file_is(path, "libc-2.") || aq_file_is(path, "libdl-2.");
}

static void *do_nothing(void *unused) { return unused; }

bool aq_in_base_namespace(void) {
    Lmid_t namespace;
    return dlinfo(aq_own_library(), RTLD_DI_LMID, &namespace) != 0 || namespace == LM_ID_BASE;
}

void aq_announce_threads(void) {
    struct link_map *libc = AQ_GLIBC(dlmopen)(LM_ID_BASE, "libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
    __typeof__(&pthread_create) create = libc ? aq_function_in(libc, "pthread_create") : NULL;
    __typeof__(&pthread_join) join = libc ? aq_function_in(libc, "pthread_join") : NULL;
    pthread_t thread;
    if (create && join && create(&thread, NULL, do_nothing, NULL) == 0) join(thread, NULL);
}
