/* Every C reader behind one entry point. The first byte of an input chooses the reader.
 *
 * With FUZZING this is a target for libFuzzer. Without, it reads inputs from standard input, each after
 * its length, and prints a line for each: what was read, or "refused". */
#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../../../../native/ldcache/cache.h"
#include "../../../../native/ldcache/json.h"
#include "compute/turns.h"
#include "compute/tuning.h"
#include "mps.h"
#include "tenant.h"
#include "visible.h"

#ifdef FUZZING
#define SAY(...) ((void)snprintf(NULL, 0, __VA_ARGS__))
#else
#define SAY(...) ((void)printf(__VA_ARGS__))
#endif
#define NOW (1000 * AQ_SECOND)

const struct aq_grant *aq_grant(void) {
    static const struct aq_grant two = {
        .gpu_count = 2, .gpus = {{.uuid = "GPU-aa"}, {"GPU-bb", {.memory = 5 * AQ_MIB, .cap = 50, .mps = 1}}}};
    return &two;
}

int64_t aq_now(void) { return NOW; }

static void say_share(const struct aq_share *share) {
    SAY(" %lld %d %d %d %d", (long long)share->memory, share->percent, share->cap, share->priority, share->mps);
}

static bool grant_file(char *text, size_t size) {
    struct aq_grant grant;
    if (strlen(text) != size || aq_parse_grant(text, &grant)) return false;
    assert(grant.gpu_count >= 1 && grant.gpu_count <= AQ_MAX_GPUS && !strchr(grant.tenant, '/'));
    SAY("%s", grant.tenant);
    for (size_t i = 0; i < grant.gpu_count; i++) {
        assert(!strchr(grant.gpus[i].uuid, '/'));
        SAY(" %s", grant.gpus[i].uuid);
        say_share(&grant.gpus[i].share);
    }
    return true;
}

/* Up to four heads. Whatever they claim, a wait ends within a lease and a half. */
static bool neighbours(char *bytes, size_t size) {
    struct aq_claim self = {.id = 2, .priority = AQ_PRIORITY_NORMAL, .has_virtual_time = true}, others[4];
    struct aq_record_head head;
    size_t count = 0;
    for (size_t at = 0; at + sizeof head <= size && count < AQ_COUNT(others); at += sizeof head) {
        memcpy((void *)&head, bytes + at, sizeof head);
        if (at % 128) head.virtual_time = aq_seal(head.virtual_time); /* no fuzzer would guess the check */
        struct aq_claim_tail tail = {.floor_served_until = head.active_at, .brief = head.light};
        if (aq_read_claim(&head, at, NOW, &others[count])) aq_read_tail(&others[count++], &tail, NOW);
    }
    if (!count) return false;
    for (size_t i = 0; i < count * AQ_LEASES; i++) assert(others[i / AQ_LEASES].leases[i % AQ_LEASES] <= NOW + 2 * AQ_LEASE);
    int ahead = aq_whom_to_wait_for(&self, others, count), fair = aq_fair_part_of(&self, others, count).percent;
    assert(fair >= 0 && fair < 100 && (ahead == -1 || (ahead < (int)count && aq_contends(&others[ahead]))));
    self.virtual_time = aq_on_waking(&self, others, count, NOW);
    aq_after_holding(&self, others, count, AQ_QUANTUM);
    SAY("%d %d", others[0].percent, others[0].priority);
    return true;
}

/* The totals, and then the slots with no gap between. */
static bool own_record(char *bytes, size_t size) {
    static struct aq_record record;
    size_t totals = offsetof(struct aq_record, membership);
    if (size < totals) return false;
    memset((void *)record.slots, 0, sizeof record.slots);
    memcpy((void *)&record, bytes, totals);
    memcpy((void *)record.slots, bytes + totals, (size_t)aq_min(size - totals, sizeof record.slots));
    assert(aq_tenant_held(&record) >= 0);
    SAY("%lld", (long long)aq_tenant_held(&record));
    return true;
}

/* One value a line. None may raise a grant. */
static bool variables(char *text, size_t size) {
    static const char *const names[] = {"CUDA_DEVICE_MEMORY_LIMIT", "CUDA_DEVICE_SM_LIMIT_0", "CUDA_TASK_PRIORITY",
                                        "GPU_CORE_UTILIZATION_POLICY"};
    char *entries[AQ_COUNT(names) + 1] = {0}, **before = environ;
    for (size_t i = 0; i < AQ_COUNT(names); i++) assert(asprintf(&entries[i], "%s=%s", names[i], strsep(&text, "\n") ?: "") > 0);
    struct aq_share share = {4096 * AQ_MIB, 50, 50, AQ_PRIORITY_NORMAL};
    environ = entries; /* setenv would keep every value for good */
    bool sound = !aq_lower_by_environment(&share, 0, true);
    environ = before;
    for (size_t i = 0; i < AQ_COUNT(names); i++) free(entries[i]);
    assert(share.memory > 0 && share.memory <= 4096 * AQ_MIB && share.priority <= AQ_PRIORITY_NORMAL);
    assert(share.percent > 0 && share.percent <= 50 && share.cap > 0 && share.cap <= 50);
    if (sound) say_share(&share);
    return (void)size, sound;
}

static bool visible_devices(char *text, size_t size) {
    char list[AQ_MAX_GPUS * AQ_UUID_SIZE] = "";
    aq_list_visible_gpus(text, list);
    assert(aq_place_among_visible(text, "GPU-aa", 0) <= (int)size);
    assert(strlen(list) <= strlen("GPU-aa,GPU-bb") && strspn(list, "GPU-ab,") == strlen(list));
    unsetenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT");
    aq_prepare_mps_client(list, "/tenant");
    assert(!strstr(list, "GPU-bb") == !getenv("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"));
    SAY("%s", list);
    return *list;
}

static bool loader_cache(char *old, size_t size) {
    char *paths[] = {"/usr/lib/libcuda.so.1", "/usr/lib/libnvidia-ml.so.1"};
    size_t new_size;
    char *cache = cache_with(old, size, paths, AQ_COUNT(paths), &new_size);
    if (!cache) return false;
    assert(new_size <= 2 * size + 200 && memmem(cache, new_size, paths[1], strlen(paths[1])));
    SAY("%zu", new_size);
    free(cache);
    return true;
}

static bool container_config(char *text, size_t size) {
    char path[32];
    if (!json_text(json_member(json_member(text, "root"), "path"), path, sizeof path)) return false;
    assert(memmem(text, size, path, strlen(path)));
    for (char *at = path; *at; at++) SAY("%02x", (unsigned char)*at);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool (*const readers[])(char *, size_t) = {grant_file,      neighbours,   own_record,      variables,
                                                      visible_devices, loader_cache, container_config};
    if (size == 0) return 0;
    char *copy = calloc(1, size); /* ends in the zero byte that callers add, and no later */
    memcpy(copy, data + 1, size - 1);
    bool sound = readers[data[0] % AQ_COUNT(readers)](copy, size - 1);
    SAY("%s\n", sound ? "" : "refused");
    free(copy);
    return 0;
}

#ifndef FUZZING
int main(void) {
    static uint8_t input[1 << 20];
    for (uint32_t size; fread(&size, sizeof size, 1, stdin) == 1;) {
        assert(size <= sizeof input && fread(input, 1, size, stdin) == size);
        LLVMFuzzerTestOneInput(input, size);
    }
}
#endif
