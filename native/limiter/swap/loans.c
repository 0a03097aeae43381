#include "loans.h"

#include <stdlib.h>

#include "latch.h"
#include "room.h"

#define BOOKING_POLL (5 * AQ_MS)
#define WORTH_A_NOTICE (5 * AQ_SECOND)

void aq_await_booking(struct aq_gpu *gpu) {
    struct aq_survey *survey = malloc(sizeof *survey);
    int64_t booked = gpu->booked, notice_at = aq_now() + WORTH_A_NOTICE;
    while (survey && aq_others_borrow(gpu)) {
        aq_survey_card(gpu, true, survey);
        if (!aq_is_overdrawn(&survey->card)) break;
        for (size_t index = 1; index < survey->card.count && aq_now() > notice_at; index++) {
            if (!survey->card.all[index].stuck || !aq_borrowed(&survey->card.all[index])) continue;
            aq_notice("waiting for tenant %s to give back GPU memory that it has borrowed", survey->names[index]);
            notice_at = INT64_MAX;
        }
        int depth = aq_step_out();
        aq_sleep(BOOKING_POLL);
        aq_step_in(depth);
    }
    gpu->file.record->swap.honoured = booked;
    free(survey);
}

static bool is_within_booking(const struct aq_gpu *gpu, int64_t more) {
    return aq_tenant_held(gpu->file.record) + more <= gpu->booked;
}

bool aq_may_borrow(struct aq_gpu *gpu, int64_t bytes) {
    if (is_within_booking(gpu, bytes)) return true;
    struct aq_survey *survey = malloc(sizeof *survey);
    if (!survey) return false;
    struct aq_verdict verdict;
    aq_survey_card(gpu, gpu->wanted, survey);
    aq_decide(&survey->card, survey->taken_at, &verdict);
    bool may = aq_allowance(&survey->card, &verdict, 0, survey->taken_at) >= bytes;
    free(survey);
    return may;
}

bool aq_loan_stands(struct aq_gpu *gpu) {
    if (is_within_booking(gpu, 0)) return true;
    struct aq_survey *survey = malloc(sizeof *survey);
    if (survey) aq_survey_card(gpu, false, survey);
    bool stands = survey && !aq_is_overdrawn(&survey->card);
    free(survey);
    return stands;
}

void aq_show_wanted(struct aq_gpu *gpu) {
    struct aq_member *member = aq_own_member(&gpu->file);
    if (member) member->wanted_mib = (uint32_t)(aq_round_up((uint64_t)gpu->wanted, AQ_MIB) / AQ_MIB);
}

void aq_want_room(struct aq_gpu *gpu, int64_t bytes) {
    gpu->wanted += bytes;
    /* Once it has the room, a neighbour that still saw the request would give as much again. */
    if (bytes < 0) aq_show_wanted(gpu);
    aq_note_activity();
    aq_wake_mover();
}

void aq_await_room(void) {
    int depth = aq_step_out();
    aq_await_mover();
    aq_step_in(depth);
}
