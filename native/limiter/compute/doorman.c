#include "doorman.h"

#include <sys/mman.h>

#include "queuing.h"
#include "tuning.h"

/* Short naps keep a core awake, which in a virtual machine can slow the urgent tenant's own thread by a quarter.
 * So they are only for a higher priority that might not wake us. */
static int64_t longest_nap(const struct aq_record_head *head, const struct aq_snapshot *higher, int64_t now) {
    if (now - head->active_at >= AQ_LEASE) return AQ_LEASE;
    for (size_t index = 0; index < higher->count; index++)
        if (aq_needs_polling(&higher->claims[index], index < AQ_MAX_WATCHES, now)) return AQ_DOORMAN_NAP;
    return AQ_KEEPER_LATE;
}

/* Only below a higher priority does work have doors. Any other that said it was parked would run on, into a floor. */
static bool has_higher(const struct aq_claim *self, const struct aq_snapshot *snapshot) {
    for (size_t index = 0; index < snapshot->count; index++)
        if (snapshot->claims[index].priority > self->priority) return true;
    return false;
}

static void *mind_door(void *argument) {
    struct aq_door *door = argument;
    struct aq_snapshot snapshot;
    for (;;) {
        struct aq_record_head *head = &door->gpu->file.record->head;
        int64_t now = aq_now();
        /* The keeper may be stuck behind a call, such as a free, that waits for the very work that it holds. */
        bool keeper_is_late = now > door->keeper_due_at + AQ_KEEPER_LATE;
        if (aq_door_awaits_turn(door) && (keeper_is_late || door->stays_open)) aq_door_begin_turn(door);
        aq_snapshot_neighbours(door->neighbours, door->gpu->priority + 1, now, &snapshot);
        struct aq_claim self = aq_own_claim(door->gpu, door->id, &snapshot, now);
        bool may_shut = has_higher(&self, &snapshot) && !door->stays_open;
        int blocker = may_shut ? aq_whom_to_yield_to(&self, snapshot.claims, snapshot.count) : -1;
        aq_door_set_shut(door, head, blocker >= 0, now);
        if (blocker >= 0) {
            aq_wait_for_change(&snapshot.watches[blocker], 1, aq_patience_with(&self, &snapshot.claims[blocker], now));
        } else {
            size_t watched = (size_t)aq_min((int64_t)snapshot.count, AQ_MAX_WATCHES);
            aq_wait_for_change(snapshot.watches, watched, longest_nap(head, &snapshot, now));
        }
    }
    return NULL;
}

static bool start_doorman(struct aq_door *door) {
    if (!door->pages) {
        /* Shared, so that a fork cannot move us to a copy that the GPU does not see. */
        void *pages = mmap(NULL, AQ_DOOR_WORDS * AQ_DOOR_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (pages == MAP_FAILED) return false;
        door->pages = pages;
    }
    return door->has_doorman = door->has_doorman || aq_start_thread("aliquot-door", mind_door, door);
}

static bool register_word(struct aq_door *door, struct aq_door_handle *handle, CUcontext context) {
    int index = 0;
    while (index < AQ_DOOR_WORDS && door->taken[index]) index++;
    if (index == AQ_DOOR_WORDS || aq_cuda.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS) return false;
    void *word = (void *)aq_door_words(door, index);
    CUresult status = aq_cuda.cuMemHostRegister_v2(word, AQ_DOOR_PAGE, CU_MEMHOSTREGISTER_DEVICEMAP);
    bool registered = (status == CUDA_SUCCESS || status == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) &&
                      aq_cuda.cuMemHostGetDevicePointer_v2(&handle->address, word, 0) == CUDA_SUCCESS;
    aq_cuda.cuCtxPopCurrent_v2(&context);
    if (registered) *(handle->taken = &door->taken[index]) = true;
    return registered;
}

bool aq_door_prepare(struct aq_door *door, struct aq_door_handle *handle, CUcontext context) {
    if (!handle->taken && !handle->unavailable && !aq_another_is_stuck())
        handle->unavailable = !aq_cuda.cuStreamWaitValue32_v2 || !aq_cuda.cuMemHostRegister_v2 ||
                              !start_doorman(door) || !register_word(door, handle, context);
    return handle->taken && !handle->unavailable;
}
