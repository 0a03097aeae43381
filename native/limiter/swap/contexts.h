/* The program's contexts, in which our own threads work. */
#pragma once

#include "elastic.h"

void aq_list_context(const struct aq_gpu *gpu, CUcontext context);
/* Calls `action` in each of the GPU's contexts, or with NULL in all, until it gives false. False at exit too. */
bool aq_in_each_context(const struct aq_gpu *gpu, bool (*action)(void));
/* Makes `context` current, or with NULL the GPU's oldest, and keeps it from ending. NULL if there is none. */
CUcontext aq_borrow_context(const struct aq_gpu *gpu, CUcontext context);
void aq_return_context(void);

/* At exit: none is lent again. */
void aq_retire_contexts(void);
/* Waits a while for borrowers, and keeps new ones out. */
void aq_freeze_contexts(void);
void aq_thaw_contexts(const struct aq_gpu *gpu, bool (*has_ended)(CUcontext, CUcontext), CUcontext ended);
