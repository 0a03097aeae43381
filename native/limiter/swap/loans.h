/* Room on the card for an allocation: what the ledger asks beyond the tenant's own limit. */
#pragma once

#include "gpu.h"

/* For any tenant: returns once borrowers have left what it has booked. */
void aq_await_booking(struct aq_gpu *gpu);

/* A loan is asked for, shown in the record, and then checked, so two tenants never both take the last room. */
bool aq_may_borrow(struct aq_gpu *gpu, int64_t bytes);
bool aq_loan_stands(struct aq_gpu *gpu);

/* Puts the tenant in the line for `bytes` more, or with a negative figure takes it out again. */
void aq_want_room(struct aq_gpu *gpu, int64_t bytes);
void aq_show_wanted(struct aq_gpu *gpu);
/* Sleeps until it is worth asking again. The tenant may be swapped meanwhile. */
void aq_await_room(void);
