#include "deference.h"

#include "compute/state.h"
#include "compute/tuning.h"

/* About 100 µs of the bus. */
#define SLICE (4 * AQ_MIB)
/* A higher priority that has had work this recently is expected to have more. */
#define EXPECTED_FOR (10 * AQ_SECOND)
#define POLL (200 * AQ_US)
/* Waiting is earned by copying in its pauses, so one that never pauses cannot hold a swap up. */
#define WAIT_PER_COPY 3
#define LONGEST_WAIT (200 * AQ_MS)

enum presence { ABSENT, PAUSING, AT_WORK };

static enum presence higher_priority(struct aq_gpu *gpu) {
    static struct aq_snapshot snapshot;
    int64_t now = aq_now();
    enum presence presence = ABSENT;
    aq_snapshot_neighbours(&gpu->gate->neighbours, gpu->priority + 1, now, &snapshot);
    for (const struct aq_claim *other = snapshot.claims; other < snapshot.claims + snapshot.count; other++) {
        if (other->priority <= gpu->priority || !other->active_at || now - other->active_at > EXPECTED_FOR) continue;
        if (aq_contends(other) || now - other->active_at < AQ_LONGEST_HOLD) return AT_WORK;
        presence = PAUSING;
    }
    return presence;
}

int64_t aq_make_way(struct aq_gpu *gpu, CUstream stream, int64_t bytes) {
    static int64_t waited;
    if (!gpu->gate || !higher_priority(gpu)) return bytes;
    int64_t began = aq_now();
    aq_cuda.cuStreamSynchronize(stream);
    enum presence presence = higher_priority(gpu);
    if (presence == PAUSING) waited = aq_max(waited - WAIT_PER_COPY * (aq_now() - began), 0);
    for (; presence == AT_WORK && waited < LONGEST_WAIT; presence = higher_priority(gpu)) {
        began = aq_now();
        aq_sleep(POLL);
        waited += aq_now() - began;
    }
    return aq_min(bytes, SLICE);
}
