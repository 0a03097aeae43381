#include "holdings.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct aq_table holdings, blocks;

static uint64_t block_of(uint64_t address) { return address / AQ_BLOCK + 1; }

static int64_t add(const struct aq_entry *holding) {
    struct aq_entry *entry = aq_table_add(&holdings, holding->key);
    if (!entry) return 0; /* left to NVML's figure */
    *entry = *holding;
    if (holding->bytes) return holding->bytes;
    struct aq_entry *block = aq_table_add(&blocks, block_of(holding->key));
    return block && block->references++ == 0 ? AQ_BLOCK : 0;
}

static int64_t take_out(struct aq_entry *entry) {
    int64_t credit = entry->bytes;
    struct aq_entry *block = credit ? NULL : aq_table_find(&blocks, block_of(entry->key));
    if (block && --block->references == 0) {
        aq_table_remove(&blocks, block);
        credit = AQ_BLOCK;
    }
    aq_table_remove(&holdings, entry);
    return credit;
}

int64_t aq_hold(struct aq_gpu *gpu, uint64_t key, int64_t bytes, bool managed) {
    CUcontext context = NULL;
    if (!key) return 0;
    aq_cuda.cuCtxGetCurrent(&context);
    pthread_mutex_lock(&lock);
    int64_t charge = add(&(struct aq_entry){key, gpu, (uintptr_t)context, bytes, .managed = managed});
    pthread_mutex_unlock(&lock);
    return charge;
}

struct aq_release aq_begin_release(uint64_t key) {
    struct aq_release release = {0};
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_find(&holdings, key);
    if (entry) {
        release.entry = *entry;
        release.credit = take_out(entry);
    }
    pthread_mutex_unlock(&lock);
    /* Shown as under way, so that a reading of NVML taken meanwhile is known to be in doubt. */
    if (release.credit) aq_commit(release.entry.gpu, -release.credit, -release.credit, release.entry.managed);
    return release;
}

CUresult aq_end_release(const struct aq_release *release, CUresult status) {
    if (!release->entry.gpu) return status;
    int64_t still_held = 0;
    if (status != CUDA_SUCCESS) {
        pthread_mutex_lock(&lock);
        still_held = add(&release->entry);
        pthread_mutex_unlock(&lock);
    }
    aq_commit(release->entry.gpu, release->credit, still_held, release->entry.managed);
    return status;
}

int64_t aq_release_contexts(struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    int64_t plain = 0, managed = 0;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < holdings.capacity; i++) {
        struct aq_entry *entry = &holdings.entries[i];
        while (entry->key && entry->gpu == gpu && has_ended((CUcontext)entry->owner, ended)) {
            int64_t *sum = entry->managed ? &managed : &plain;
            *sum += take_out(entry);
        }
    }
    pthread_mutex_unlock(&lock);
    aq_commit(gpu, -plain, -plain, false);
    aq_commit(gpu, -managed, -managed, true);
    return plain + managed;
}
