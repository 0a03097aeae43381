#include "queuing.h"

#define LONGEST_QUICK_CALL (200 * AQ_US)
#define LONGEST_COPY_CALL (100 * AQ_MS)

/* Others add these to a thread's call, and the thread wipes them when that ends. */
enum { WATCHED = 4, STANDS = 8 };

/* Places are given out in turn and never given back. Threads that come to share one can only hide each other's calls. */
static struct {
    _Alignas(64) _Atomic uint8_t call;
} places[1024];
static _Atomic size_t threads;

__thread _Atomic uint8_t *aq_own_call;

_Atomic uint8_t *aq_list_thread(void) { return aq_own_call = &places[threads++ % AQ_COUNT(places)].call; }

static bool holds_for_another(bool (*test)(_Atomic uint8_t *call)) {
    for (size_t index = 0; index < threads && index < AQ_COUNT(places); index++)
        if (&places[index].call != aq_own_call && test(&places[index].call)) return true;
    return false;
}

static bool is_under_way(_Atomic uint8_t *call) { return *call != AQ_NO_CALL; }

static bool stands(_Atomic uint8_t *call) {
    uint8_t seen = *call;
    if (seen == AQ_NO_CALL || (seen & STANDS)) return seen & STANDS;
    if (!atomic_compare_exchange_strong(call, &seen, seen | WATCHED) && !(seen & WATCHED)) return false;
    int64_t since = aq_now(), longest = seen & AQ_COPY_CALL ? LONGEST_COPY_CALL : LONGEST_QUICK_CALL;
    for (int64_t waited = 0; (seen = *call) & WATCHED; waited = aq_now() - since) {
        if (waited > longest) return atomic_compare_exchange_strong(call, &seen, seen | STANDS) || (seen & STANDS);
        if (waited > LONGEST_QUICK_CALL) aq_sleep(LONGEST_QUICK_CALL);
    }
    return false;
}

bool aq_another_is_queuing(void) { return holds_for_another(is_under_way); }

bool aq_another_stands(void) { return holds_for_another(stands); }
