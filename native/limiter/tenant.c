#include "tenant.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "table.h"

#define DEFAULT_STATE_DIRECTORY "/dev/shm/aliquot"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static enum aq_standing standing;
static struct aq_grant grant;
static char folder[PATH_MAX / 2], grant_path[PATH_MAX];

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static struct opened_gpu {
    struct aq_gpu gpu;
    struct stat grant_file;
} *opened[AQ_MAX_GPUS];

static void lock_opening(void) { pthread_mutex_lock(&opening); }
static void unlock_opening(void) { pthread_mutex_unlock(&opening); }

/* Slots are owned through the open file, so a child that goes on to use the GPU has to open its own. */
static void forget_in_child(void) {
    memset(opened, 0, sizeof opened);
    unlock_opening();
}

/* Without a grant, processes share a budget if they name the same accounting file, as under HAMi. */
static void limit_by_environment(void) {
    const char *state = getenv("ALIQUOT_STATE_DIR"), *cache = getenv("CUDA_DEVICE_MEMORY_SHARED_CACHE");
    snprintf(folder, sizeof folder, "%s", state && *state ? state : DEFAULT_STATE_DIRECTORY);
    snprintf(grant.tenant, sizeof grant.tenant, "preload-%u-%08x", geteuid(), (uint32_t)aq_hash_text(cache ?: ""));
    standing = AQ_SELF_LIMITED;
}

static const char *_Atomic library_path;

/* The grant lies beside the path that we were loaded by, so no variable can hide or replace it. */
static void find_grant(void) {
    const char *library = library_path, *slash = strrchr(library, '/');
    pthread_atfork(lock_opening, unlock_opening, forget_in_child);
    snprintf(folder, sizeof folder, "%.*s", slash ? (int)(slash - library) : 0, library);
    snprintf(grant_path, sizeof grant_path, "%s/gpus", folder);
    bool in_tenant_folder = slash && access(grant_path, F_OK) == 0;
    bool tenant_was_removed = folder[0] == '/' && access(folder, F_OK) != 0;
    snprintf(grant_path, sizeof grant_path, "%s/etc/grant", folder);
    if (in_tenant_folder || tenant_was_removed || (slash && access(grant_path, F_OK) == 0)) {
        const char *problem = aq_read_grant(grant_path, &grant);
        if (problem) aq_notice("refusing the GPU, because the grant %s cannot be read: %s", grant_path, problem);
        standing = problem ? AQ_BROKEN : AQ_GRANTED;
    } else if (aq_environment_limits()) {
        limit_by_environment();
    }
}

enum aq_standing aq_standing(void) {
    Dl_info library;
    /* dladdr takes the loader's lock, so it stays outside the once: a constructor may be waiting there. */
    if (!library_path) library_path = dladdr((void *)find_grant, &library) ? library.dli_fname : "";
    pthread_once(&once, find_grant);
    return standing;
}

const struct aq_grant *aq_grant(void) { return &grant; }
const char *aq_tenant_folder(void) { return folder; }

static bool adopt_share(struct aq_gpu *gpu, const struct aq_grant *source) {
    int place = aq_find_granted(source, gpu->uuid);
    if (standing == AQ_GRANTED && place < 0) {
        aq_notice("refusing %s, because it is not in this tenant's grant", gpu->uuid);
        return false;
    }
    struct aq_share share = place < 0 ? (struct aq_share){0} : source->gpus[place].share;
    bool under_mps = share.mps && !gpu->mps_absent;
    if (under_mps) share.percent = share.cap = 0;
    const char *unreadable = aq_lower_by_environment(&share, gpu->index, standing == AQ_GRANTED);
    if (unreadable) {
        aq_notice("refusing the GPU, because %s cannot be read: give memory as 4096m or 4g, others as whole numbers",
                  unreadable);
        return false;
    }
    gpu->memory_limit = share.memory;
    gpu->percent = share.percent;
    gpu->cap = share.cap;
    gpu->priority = (int)share.priority;
    gpu->under_mps = under_mps;
    return true;
}

static void publish_share(struct aq_gpu *gpu) {
    struct aq_record *record = gpu->file.record;
    record->memory_limit = gpu->memory_limit;
    record->cap = (uint32_t)gpu->cap;
    record->head.percent = (uint32_t)gpu->percent;
    record->head.priority = (uint16_t)gpu->priority;
    record->head.version = AQ_RECORD_VERSION;
    record->head.magic = AQ_RECORD_MAGIC;
}

/* Sticky and open to all, like /tmp: every user can add a record, and none can remove another's. */
static void make_shared_directories(char *path) {
    for (char *end = path + strlen(folder); end; end = *end ? strchrnul(end + 1, '/') : NULL) {
        char separator = *end;
        *end = '\0';
        /* The owner of the directory above could put a link in its place at once. */
        int made = mkdir(path, 01777) == 0 ? open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
        if (made >= 0) {
            fchmod(made, 01777);
            close(made);
        }
        *end = separator;
    }
}

static bool open_gpu(struct aq_gpu *gpu, const char *uuid, int index) {
    snprintf(gpu->uuid, sizeof gpu->uuid, "%s", uuid);
    snprintf(gpu->directory, sizeof gpu->directory, "%s/gpus/%.47s", folder, uuid);
    gpu->index = standing == AQ_GRANTED ? aq_find_granted(&grant, uuid) : index;
    if (!adopt_share(gpu, &grant)) return false;

    char path[PATH_MAX + AQ_TENANT_SIZE + 8];
    /* Where another user owns the GPU's directory, the record lies beside the grant and is only linked there. */
    snprintf(path, sizeof path, "%s/etc/%.47s" AQ_RECORD_SUFFIX, folder, uuid);
    if (standing != AQ_GRANTED || access(path, F_OK) != 0)
        snprintf(path, sizeof path, "%s/%s" AQ_RECORD_SUFFIX, gpu->directory, grant.tenant);
    if (standing == AQ_SELF_LIMITED) make_shared_directories(gpu->directory);
    const char *problem = aq_open_record(&gpu->file, path, standing == AQ_SELF_LIMITED);
    if (problem) {
        aq_notice("refusing the GPU, because the usage record %s cannot be used: %s", path, problem);
        return false;
    }
    publish_share(gpu);
    return true;
}

struct aq_gpu *aq_open_gpu(const char *uuid, int index) {
    lock_opening();
    size_t place = 0;
    while (place < AQ_MAX_GPUS && opened[place] && strcmp(opened[place]->gpu.uuid, uuid) != 0) place++;
    if (place < AQ_MAX_GPUS && !opened[place]) {
        struct opened_gpu *fresh = calloc(1, sizeof *fresh);
        if (fresh && open_gpu(&fresh->gpu, uuid, index))
            opened[place] = fresh;
        else
            free(fresh);
    }
    struct aq_gpu *gpu = place < AQ_MAX_GPUS && opened[place] ? &opened[place]->gpu : NULL;
    unlock_opening();
    return gpu;
}

void aq_do_without_mps(struct aq_gpu *gpu) {
    aq_notice("no MPS control daemon answers, so this process takes turns on %s instead", gpu->uuid);
    gpu->mps_absent = true;
    adopt_share(gpu, &grant);
}

void aq_refresh_share(struct aq_gpu *gpu) {
    struct stat *known = &((struct opened_gpu *)gpu)->grant_file, current;
    if (standing == AQ_GRANTED && stat(grant_path, &current) == 0) {
        /* The first look only notes the file, unless it already differs from what we started with. */
        struct aq_grant latest;
        bool replaced = current.st_ino != known->st_ino || current.st_mtim.tv_nsec != known->st_mtim.tv_nsec;
        if (replaced && !aq_read_grant(grant_path, &latest) && (known->st_ino || memcmp(&latest, &grant, sizeof grant)))
            adopt_share(gpu, &latest);
        *known = current;
    }
    publish_share(gpu);
}
