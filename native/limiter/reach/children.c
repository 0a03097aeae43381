/* On one machine, only the environment brings the limiter into a program. So whatever environment a tenant
 * gives its child, the limiter is put back, and the GPUs are hidden in case it is not loaded after all.
 *
 * These functions run after vfork and in signal handlers: they use the stack and take no lock. */
#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>

#include "driver.h"
#include "folder.h"
#include "libc.h"
#include "visible.h"

#define PRELOAD "LD_PRELOAD="
#define TENANT "ALIQUOT_TENANT="
#define VISIBLE AQ_VISIBLE_VARIABLE "="
#define LIMITER "libaliquot.so"
#define SEPARATORS ": "

enum { ID_DIGITS = 12 };

/* The entry that names our tenant. Empty in a pod, and for a limiter that was preloaded by hand. */
static char tenant_entry[sizeof TENANT + NAME_MAX];
static bool tenant_known;

static bool starts_with(const char *text, const char *prefix) { return strncmp(text, prefix, strlen(prefix)) == 0; }

/* `aliquot run` loads us from a folder that is named TENANT or STATE.TENANT. */
static bool under_aliquot_run(void) {
    if (!tenant_known) {
        const char *path = aq_own_library()->l_name, *end = strrchr(path, '/') ?: path, *name = end;
        while (name > path && name[-1] != '/' && name[-1] != '.') name--;
        if (starts_with(name, AQ_RUN_PREFIX) && end - name == strlen(AQ_RUN_PREFIX) + ID_DIGITS)
            memcpy(stpcpy(tenant_entry, TENANT), name, (size_t)(end - name));
        tenant_known = true;
    }
    return *tenant_entry;
}

__attribute__((constructor)) static void start(int count, char **arguments, char **environment) {
    (void)count, (void)arguments;
    under_aliquot_run();
    aq_reveal_gpus(environ);
    aq_reveal_gpus(environment); /* main gets this one, even if an earlier constructor has replaced `environ` */
}

/* What matters in a child's environment, and the folder from which it is to load the limiter. */
struct given {
    size_t count, folder_length;
    const char *preload, *tenant, *visible, *folder;
};

static struct given read_given(char *const *environment) {
    int error = errno;
    const char *own = aq_own_library()->l_name, *mended = aq_mend_folder(); /* it may have been cleaned away */
    struct given given = {0, mended ? strlen(mended) : (size_t)(strrchr(own, '/') - own), "", "", "", mended ?: own};
    errno = error;
    /* Of a variable that is there twice, the loader takes the last and getenv the first. */
    for (const char *entry; environment && (entry = environment[given.count]); given.count++) {
        if (starts_with(entry, PRELOAD)) given.preload = entry + strlen(PRELOAD);
        if (starts_with(entry, TENANT) && !*given.tenant) given.tenant = entry;
        if (starts_with(entry, VISIBLE) && !*given.visible) given.visible = entry;
    }
    return given;
}

/* Copies the next library of a preload list, and returns the rest of the list. NULL at its end. */
static const char *take_library(const char *list, char *library) {
    list += strspn(list, SEPARATORS);
    size_t length = strcspn(list, SEPARATORS);
    *(char *)mempcpy(library, list, length) = '\0';
    return length ? list + length : NULL;
}

/* Others may come before us, as profilers like to, but not the driver, glibc or another limiter. */
static bool preloads_us(const struct given *given) {
    char library[strlen(given->preload) + 1];
    for (const char *list = given->preload; (list = take_library(list, library)) && !aq_is_driver(library) && !aq_names_glibc(library);)
        if (aq_file_is(library, LIMITER))
            return strncmp(library, given->folder, given->folder_length) == 0 &&
                   strcmp(library + given->folder_length, "/" LIMITER) == 0;
    return false;
}

static char *write_preload(const struct given *given, char *end) {
    if (preloads_us(given)) return stpcpy(end, given->preload);
    end = stpcpy(mempcpy(end, given->folder, given->folder_length), "/" LIMITER);
    for (const char *list = given->preload; (list = take_library(list, end + 1));)
        if (!aq_file_is(end + 1, LIMITER)) *end = ':', end += strlen(end);
    return end;
}

static size_t room_for(const struct given *given) {
    return sizeof PRELOAD + given->folder_length + sizeof "/" LIMITER + strlen(given->preload) +
           sizeof AQ_HIDDEN_GPUS + strlen(given->visible);
}

/* Writes the three entries that a child must have, and the null after them. */
static void write_entries(const struct given *given, char *text, char **entries) {
    entries[0] = text;
    entries[1] = text = write_preload(given, stpcpy(text, PRELOAD)) + 1;
    stpcpy(stpcpy(text, starts_with(given->visible, AQ_HIDDEN_GPUS) ? "" : AQ_HIDDEN_GPUS), given->visible);
    entries[2] = tenant_entry;
    entries[3] = NULL;
}

/* Such as the one that `aliquot doctor` starts. It has its own limiter, and comes with its GPUs hidden. */
static bool is_another_tenant(const struct given *given) {
    return starts_with(given->visible, AQ_HIDDEN_GPUS) && *given->tenant && strcmp(given->tenant, tenant_entry) != 0;
}

static char *const *restore(char *const *environment, const struct given *given, char *text, char **entries) {
    if (is_another_tenant(given)) return environment;
    char **next = entries;
    for (size_t i = 0; i < given->count; i++) {
        char *entry = environment[i];
        if (!starts_with(entry, PRELOAD) && !starts_with(entry, TENANT) && !starts_with(entry, VISIBLE)) *next++ = entry;
    }
    write_entries(given, text, next);
    return entries;
}

/* Returns the result of `call`, in which `environment` has been restored. */
#define RETURN_RESTORED(call)                                                                                \
    if (!under_aliquot_run()) return call;                                                                   \
    struct given given = read_given(environment);                                                            \
    char text[room_for(&given)], *entries[given.count + 4];                                                  \
    environment = restore(environment, &given, text, entries);                                               \
    return call

AQ_EXPORTED int execve(const char *path, char *const arguments[], char *const environment[]) {
    RETURN_RESTORED(AQ_NEXT(execve)(path, arguments, environment));
}

AQ_EXPORTED int execvpe(const char *file, char *const arguments[], char *const environment[]) {
    RETURN_RESTORED(AQ_NEXT(execvpe)(file, arguments, environment));
}

AQ_EXPORTED int fexecve(int fd, char *const arguments[], char *const environment[]) {
    RETURN_RESTORED(AQ_NEXT(fexecve)(fd, arguments, environment));
}

/* glibc has it since 2.34, as no more than this. */
AQ_EXPORTED int execveat(int folder, const char *path, char *const arguments[], char *const environment[], int flags) {
    RETURN_RESTORED((int)syscall(SYS_execveat, folder, path, arguments, environment, flags));
}

AQ_EXPORTED int posix_spawn(pid_t *child, const char *path, const posix_spawn_file_actions_t *actions,
                            const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    RETURN_RESTORED(AQ_NEXT(posix_spawn)(child, path, actions, attributes, arguments, environment));
}

AQ_EXPORTED int posix_spawnp(pid_t *child, const char *file, const posix_spawn_file_actions_t *actions,
                             const posix_spawnattr_t *attributes, char *const arguments[], char *const environment[]) {
    RETURN_RESTORED(AQ_NEXT(posix_spawnp)(child, file, actions, attributes, arguments, environment));
}

AQ_EXPORTED int execv(const char *path, char *const arguments[]) {
    return under_aliquot_run() ? execve(path, arguments, environ) : AQ_NEXT(execv)(path, arguments);
}

AQ_EXPORTED int execvp(const char *file, char *const arguments[]) {
    return under_aliquot_run() ? execvpe(file, arguments, environ) : AQ_NEXT(execvp)(file, arguments);
}

/* Defines a function that takes its arguments as a list. `rest` is then at what follows their null. */
#define LISTED(name, call)                                                                                   \
    AQ_EXPORTED int name(const char *file, const char *first, ...) {                                         \
        va_list rest;                                                                                        \
        size_t count = 1;                                                                                    \
        va_start(rest, first);                                                                               \
        while (va_arg(rest, char *)) count++;                                                                \
        va_end(rest);                                                                                        \
        char *arguments[count + 1];                                                                          \
        arguments[0] = (char *)first;                                                                        \
        va_start(rest, first);                                                                               \
        for (size_t i = 1; i <= count; i++) arguments[i] = va_arg(rest, char *);                             \
        int result = call;                                                                                   \
        va_end(rest);                                                                                        \
        return result;                                                                                       \
    }

LISTED(execl, execv(file, arguments))
LISTED(execlp, execvp(file, arguments))
LISTED(execle, execve(file, arguments, va_arg(rest, char **)))

static char *append_quoted(char *end, const char *word) {
    for (end = stpcpy(end, " '"); *word; word++) end = *word == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, word, 1);
    return stpcpy(end, "'");
}

/* system and popen start their shell inside glibc, with an `environ` that other threads are reading. If that
 * has lost the limiter, the shell is told to start another that has it. False if there is no memory. */
static bool restore_in_shell(const char *command, char **replacement) {
    *replacement = NULL;
    if (!command || !under_aliquot_run()) return true;
    struct given given = read_given(environ);
    if (preloads_us(&given)) return true;
    char text[room_for(&given)], *entries[4];
    write_entries(&given, text, entries);
    char *end = *replacement = malloc(4 * (sizeof text + sizeof tenant_entry + strlen(command)) + 64);
    if (!end) return false;
    end = stpcpy(end, "export");
    for (char **entry = entries; *entry; entry++) end = append_quoted(end, *entry);
    stpcpy(append_quoted(stpcpy(end, "; exec /bin/sh -c --"), command), " sh");
    return true;
}

AQ_EXPORTED int system(const char *command) {
    char *replacement;
    int status = restore_in_shell(command, &replacement) ? AQ_NEXT(system)(replacement ?: command) : -1;
    free(replacement);
    return status;
}

AQ_EXPORTED FILE *popen(const char *command, const char *mode) {
    char *replacement;
    FILE *stream = restore_in_shell(command, &replacement) ? AQ_NEXT(popen)(replacement ?: command, mode) : NULL;
    free(replacement);
    return stream;
}
