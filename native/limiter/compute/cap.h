/* The tenant's account of GPU time, shared by all its processes and kept without a lock. */
#pragma once

#include "record.h"

/* Charges the interval, less any part that another stream or process of the tenant has already been
 * charged for: overlapping work uses the GPU once. */
void aq_charge_interval(struct aq_record *record, int cap, int64_t start, int64_t end);
/* How long the tenant must pause. Negative when it has credit. */
int64_t aq_debt(struct aq_record *record, int cap, int64_t now);
