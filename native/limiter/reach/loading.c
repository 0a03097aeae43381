/* Ways of loading a library that would pass by a preloaded one. */
#include <errno.h>
#include <sys/auxv.h>

#include "folder.h"
#include "libc.h"
#include "lookup.h"
#include "needs.h"

enum { MOST_NAMESPACES = 16 };

/* With RTLD_DEEPBIND, a library binds to its own dependencies before it looks at us. So the tables of glibc
 * and the driver must name our hooks before it is loaded: its constructors may already use the GPU. */
static __attribute__((noinline)) int prepare_to_load(const char *name, int flags) {
    int error = errno;
    if (flags & RTLD_DEEPBIND) {
        if (!(flags & RTLD_NOLOAD)) aq_load_needed_drivers(name);
        if (!aq_redirect_lookups()) flags &= ~RTLD_DEEPBIND; /* the share comes first */
    } else if (aq_names_glibc(name)) {
        aq_redirect_lookups(); /* for foreign-function interfaces, which call libc through a handle */
    }
    errno = error;
    return flags;
}

AQ_EXPORTED AQ_EARLY void *dlopen(const char *name, int flags) {
    if (name && *name) flags = prepare_to_load(name, flags);
    AQ_TAIL_CALL return AQ_NEXT(dlopen)(name, flags);
}

static size_t libraries_from(const struct link_map *library) {
    size_t count = 0;
    for (; library; library = library->l_next) count++;
    return count;
}

/* By thread, since another thread may not have loaded its library yet. 0 for one that is not to be used again. */
static __thread unsigned char libraries_at_first[MOST_NAMESPACES];

/* A namespace whose first library is another instance of the limiter, which is thus preloaded there.
 * glibc has only a few, so one that the program has left is used again. */
static Lmid_t new_namespace(void) {
    static struct link_map *limiters[MOST_NAMESPACES];
    Lmid_t namespace;
    for (namespace = 1; namespace < MOST_NAMESPACES; namespace++)
        if (libraries_at_first[namespace] && libraries_at_first[namespace] == libraries_from(limiters[namespace]))
            return namespace;
    aq_mend_folder();
    struct link_map *limiter = AQ_GLIBC(dlmopen)(LM_ID_NEWLM, aq_own_library()->l_name, RTLD_NOW);
    if (!limiter || dlinfo(limiter, RTLD_DI_LMID, &namespace) != 0) return LM_ID_NEWLM;
    if (namespace < MOST_NAMESPACES) {
        limiters[namespace] = limiter;
        libraries_at_first[namespace] = (unsigned char)libraries_from(limiter);
    }
    return namespace;
}

/* A library that the limiter has brought along, such as libc, adds nothing to show that the namespace is in use. */
static __attribute__((noinline)) Lmid_t new_namespace_for(const char *name) {
    Lmid_t namespace = new_namespace();
    if (namespace == LM_ID_NEWLM || namespace >= MOST_NAMESPACES) return namespace;
    if (AQ_GLIBC(dlmopen)(namespace, name, RTLD_LAZY | RTLD_NOLOAD)) libraries_at_first[namespace] = 0;
    return namespace;
}

/* Leaves it to the limiter of that namespace. */
static __attribute__((noinline)) int prepare_namespace(Lmid_t namespace, const char *name, int flags) {
    __typeof__(&prepare_to_load) prepare = aq_limiter_function(namespace, "aliquot_prepare_to_load");
    return prepare ? prepare(name, flags) : flags;
}

AQ_EXPORTED int aliquot_prepare_to_load(const char *name, int flags) { return prepare_to_load(name, flags); }

AQ_EXPORTED void *dlmopen(Lmid_t namespace, const char *name, int flags) {
    if (name && *name) {
        if (namespace == LM_ID_NEWLM && (namespace = new_namespace_for(name)) == LM_ID_NEWLM) return NULL;
        flags = prepare_namespace(namespace, name, flags);
    }
    AQ_TAIL_CALL return AQ_NEXT(dlmopen)(namespace, name, flags);
}

typedef int (*visitor)(struct dl_phdr_info *, size_t, void *);

struct visit {
    visitor visit;
    void *argument;
};

static bool started;

AQ_EARLY static int visit_others(struct dl_phdr_info *library, size_t size, void *argument) {
    const struct visit *visit = argument;
    return library->dlpi_addr == aq_own_library()->l_addr ? 0 : visit->visit(library, size, visit->argument);
}

AQ_EARLY static __attribute__((noinline)) int iterate_without_us(visitor callback, void *argument) {
    return AQ_GLIBC(dl_iterate_phdr)(visit_others, &(struct visit){callback, argument});
}

AQ_EARLY static bool displaces_address_sanitizer(void) {
    for (const struct link_map *library = aq_own_library(); library; library = library->l_next)
        if (aq_file_is(library->l_name, "libasan.so") || aq_file_is(library->l_name, "libclang_rt.asan")) return true;
    return false;
}

/* AddressSanitizer ends a program in which it is not the first library, for fear of another malloc. We have
 * none, so we are left out of the list while it starts. No variable could do that in a pod. */
AQ_EXPORTED AQ_EARLY int dl_iterate_phdr(visitor callback, void *argument) {
    if (!started && displaces_address_sanitizer()) return iterate_without_us(callback, argument);
    AQ_TAIL_CALL return AQ_NEXT(dl_iterate_phdr)(callback, argument);
}

static bool has_what_we_hook(const struct link_map *library) {
    return aq_is_driver(library->l_name) || aq_names_glibc(library->l_name);
}

static void *hook_in_place_of(const char *name, const void *function) {
    return aq_hook_in_place_of(name, function) ?: aq_libc_hook_in_place_of(name, function);
}

/* In a pod, LD_PRELOAD comes before us, and some images name the driver or glibc there. */
__attribute__((constructor)) static void start(void) {
    started = true;
    const struct link_map *library = aq_own_library();
    /* The loader comes before us only if we were opened like any other library, and may be closed again. */
    while (library && !has_what_we_hook(library) && library->l_addr != getauxval(AT_BASE)) library = library->l_prev;
    if (!library || !has_what_we_hook(library) || !aq_redirect_lookups()) return;
    while (library->l_prev) library = library->l_prev;
    for (; library; library = library->l_next)
        if (!has_what_we_hook(library)) aq_rebind(library, hook_in_place_of);
}
