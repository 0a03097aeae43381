/* All that graphs need from the gate. */
#include "compute/doorman.h"
#include "compute/lanes.h"
#include "shadow.h"

void aq_look_at_gate(struct aq_shadow *shadow, CUgraphExec exec) {
    struct aq_gate *gate = shadow->gpu->gate;
    aq_lock_eagerly(&gate->lock);
    shadow->below_higher = gate->on && gate->has_higher;
    /* The gate knows the copy by the program's handle too. */
    const struct aq_cost *cost = aq_find_cost(&gate->costs, aq_key_of(aq_graph_work(exec, false)));
    if (cost) shadow->cost = cost->mean;
    pthread_mutex_unlock(&gate->lock);
}

CUdeviceptr aq_door_of(const struct aq_shadow *shadow) {
    struct aq_gate *gate = shadow->gpu->gate;
    pthread_mutex_lock(&gate->lock);
    /* All of a context's lanes have the same door. */
    struct aq_lane *lane = aq_find_lane(gate, shadow->context, CU_STREAM_LEGACY, NULL);
    bool ready = lane && aq_door_prepare(&gate->door, &lane->timer->door, shadow->context);
    CUdeviceptr address = ready ? lane->timer->door.address : 0;
    pthread_mutex_unlock(&gate->lock);
    return address;
}
