#include "contexts.h"

#include <stdlib.h>

/* A borrower may be waiting for a kernel that ends only after the call that froze them. */
#define FREEZE_PATIENCE (2 * AQ_SECOND)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int borrowers;
static atomic_bool retired;
static struct known {
    CUcontext context;
    const struct aq_gpu *gpu;
    uint64_t number;
    struct known *next;
} *oldest;

void aq_list_context(const struct aq_gpu *gpu, CUcontext context) {
    static uint64_t numbers;
    pthread_mutex_lock(&lock);
    struct known **end = &oldest;
    while (*end) end = &(*end)->next;
    if ((*end = malloc(sizeof **end))) **end = (struct known){context, gpu, ++numbers, NULL};
    pthread_mutex_unlock(&lock);
}

/* The first that fits and is newer than `number`, which it updates. */
static CUcontext borrow(const struct aq_gpu *gpu, CUcontext context, uint64_t *number) {
    pthread_mutex_lock(&lock);
    const struct known *known = retired ? NULL : oldest;
    while (known && (known->number <= *number || (gpu && known->gpu != gpu) || (context && known->context != context)))
        known = known->next;
    context = known && aq_cuda.cuCtxPushCurrent_v2(known->context) == CUDA_SUCCESS ? known->context : NULL;
    if (context) *number = known->number;
    borrowers += context != NULL;
    pthread_mutex_unlock(&lock);
    return context;
}

CUcontext aq_borrow_context(const struct aq_gpu *gpu, CUcontext context) { return borrow(gpu, context, &(uint64_t){0}); }

void aq_return_context(void) {
    aq_cuda.cuCtxPopCurrent_v2(&(CUcontext){NULL});
    borrowers--;
}

bool aq_in_each_context(const struct aq_gpu *gpu, bool (*action)(void)) {
    bool fine = true;
    for (uint64_t number = 0; fine && borrow(gpu, NULL, &number); aq_return_context()) fine = action();
    return fine && !retired;
}

void aq_freeze_contexts(void) {
    pthread_mutex_lock(&lock);
    for (int64_t give_up = aq_now() + FREEZE_PATIENCE; borrowers && aq_now() < give_up;) aq_sleep(100 * AQ_US);
}

void aq_retire_contexts(void) {
    aq_freeze_contexts();
    retired = true;
    pthread_mutex_unlock(&lock);
}

void aq_thaw_contexts(const struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended) {
    for (struct known **link = &oldest, *known; has_ended && (known = *link);) {
        if (known->gpu == gpu && has_ended(known->context, ended)) {
            *link = known->next;
            free(known);
        } else {
            link = &known->next;
        }
    }
    pthread_mutex_unlock(&lock);
}
