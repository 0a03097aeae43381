/* Most programs make a graph, instantiate it and destroy it, and a clone would add over a quarter to that time.
 * So such a graph is only borrowed, and taken over when the program destroys it. It is cloned only if we need
 * it before then, or if the program is about to change any graph but its newest: we do not find out which. */
#include "process.h"
#include "shadow.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* held while we clone, so that changes wait for that */
static struct aq_table loans;                            /* by graph; `owner` is the shadow */
static atomic_bool any_loans;
/* Made last, and not on loan. Any other may be part of a capture or of another graph, and so change or end
 * without a call on it. */
static _Atomic(CUgraph) newest;

CUresult aq_note_new_graph(CUresult status, const CUgraph *graph) {
    if (status == CUDA_SUCCESS && graph) newest = *graph;
    return status;
}

static bool take_if_newest(CUgraph graph) { return atomic_compare_exchange_strong(&newest, &graph, NULL); }

bool aq_borrow(struct aq_shadow *shadow, CUgraph graph) {
    if (!take_if_newest(graph)) return false;
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_add(&loans, (uintptr_t)graph);
    if (entry) {
        entry->owner = (uintptr_t)shadow;
        shadow->loan.graph = graph;
        shadow->has_loan = any_loans = true;
    }
    pthread_mutex_unlock(&lock);
    return entry;
}

enum ending { CLONE, TAKE_OVER, GIVE_BACK };

static void end(struct aq_entry *entry, enum ending ending) {
    struct aq_shadow *shadow = (struct aq_shadow *)entry->owner;
    CUgraph graph = shadow->loan.graph, clone;
    if (ending == CLONE && !shadow->orphaned) {
        CUstreamCaptureMode mode = aq_relax_capture();
        if (aq_cuda.cuGraphClone(&clone, graph) == CUDA_SUCCESS) shadow->loan.kept = clone;
        aq_restore_capture(mode);
    }
    if (ending == TAKE_OVER) shadow->loan.kept = graph;
    shadow->loan.graph = NULL;
    aq_table_remove(&loans, entry);
    any_loans = loans.count;
}

static bool end_loan_of(CUgraph graph, enum ending ending) {
    if (!graph || !any_loans || !aq_limiting()) return false;
    pthread_mutex_lock(&lock);
    struct aq_entry *entry = aq_table_find(&loans, (uintptr_t)graph);
    bool orphaned = entry && ((struct aq_shadow *)entry->owner)->orphaned;
    if (entry) end(entry, orphaned ? GIVE_BACK : ending);
    pthread_mutex_unlock(&lock);
    return entry && !orphaned;
}

void aq_end_loan(CUgraph graph) { end_loan_of(graph, CLONE); }

bool aq_take_over(CUgraph graph) {
    take_if_newest(graph);
    return end_loan_of(graph, TAKE_OVER);
}

void aq_end_loans(void) {
    if (newest) newest = NULL;
    if (!any_loans || !aq_limiting()) return;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; loans.count; i = (i + 1) % loans.capacity)
        if (loans.entries[i].key) end(&loans.entries[i], CLONE);
    pthread_mutex_unlock(&lock);
}

void aq_end_loans_to_change(CUgraph graph) {
    if (!graph || graph != newest) aq_end_loans();
}

void aq_settle_loan(struct aq_shadow *shadow, bool wanted) {
    if (!shadow->has_loan) return;
    pthread_mutex_lock(&lock);
    if (shadow->loan.graph) end(aq_table_find(&loans, (uintptr_t)shadow->loan.graph), wanted ? CLONE : GIVE_BACK);
    shadow->first = shadow->current = shadow->loan.kept;
    shadow->forsaken = !shadow->first;
    shadow->has_loan = false;
    pthread_mutex_unlock(&lock);
}
