#include "queuing.h"

#define USUAL_CALL (30 * AQ_US)
#define FIRST_PATIENCE (100 * AQ_MS)
#define LONGEST_PATIENCE (2 * AQ_SECOND)

/* It doubles each time that it runs out, or a stream of long kernels would seem stuck at every look. */
static _Atomic int64_t patience = FIRST_PATIENCE;

/* Places are given out in turn and never given back. Threads that come to share one can only hide each other's calls. */
static struct {
    _Alignas(64) _Atomic enum aq_call call;
} places[1024];
static _Atomic size_t threads;

__thread _Atomic enum aq_call *aq_own_call;

_Atomic enum aq_call *aq_list_thread(void) { return aq_own_call = &places[threads++ % AQ_COUNT(places)].call; }

static bool change(_Atomic enum aq_call *call, enum aq_call from, enum aq_call to) {
    return atomic_compare_exchange_strong(call, &from, to);
}

static bool is_stuck(_Atomic enum aq_call *call) {
    if (*call == AQ_NO_CALL) return false;
    change(call, AQ_IN_CALL, AQ_WATCHED_CALL);
    for (int64_t since = aq_now(); *call == AQ_WATCHED_CALL;) {
        int64_t waited = aq_now() - since;
        if (waited > patience && change(call, AQ_WATCHED_CALL, AQ_STUCK_CALL))
            patience = aq_min(2 * patience, LONGEST_PATIENCE);
        else if (waited > USUAL_CALL)
            aq_sleep(aq_min(waited / 4, AQ_MS));
    }
    return *call == AQ_STUCK_CALL;
}

bool aq_another_is_stuck(void) {
    for (size_t index = 0; index < threads && index < AQ_COUNT(places); index++)
        if (&places[index].call != aq_own_call && is_stuck(&places[index].call)) return true;
    return false;
}
