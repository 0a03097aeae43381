/* The gate's dealings with the other members of its overlap group, by the rules in groups.h. */
#pragma once

#include "state.h"

struct aq_fellows {
    bool crowded;        /* another member of its group has launched of late */
    int64_t launched_at; /* the latest launch by another member of its party */
};

/* After a scan of the neighbours, without the gate's lock. Publishes the tenant's part of the time that it shares. */
struct aq_fellows aq_look_at_fellows(struct aq_gate *gate, int64_t now);
/* Under the gate's lock: takes in a segment that took `elapsed` at most, of which the tenant has been `charged`. */
void aq_credit_member(struct aq_gate *gate, const struct aq_segment *segment, int64_t elapsed, int64_t charged, int64_t now);
