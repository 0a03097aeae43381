/* How long to keep the turn once the work has run out. Pure.
 *
 * A language model's server leaves the GPU idle for a moment between tokens. A lower priority that slipped into
 * each such gap would delay each token, so the turn is kept across gaps as long as those that the program often
 * leaves. Work has to pay for those gaps, held or not, so a program that only ticks now and then holds none. */
#pragma once

#include "os.h"

struct aq_gaps {
    int64_t work; /* the caller adds what it launches; gaps spend it */
    int64_t count;
    uint32_t bridgeable; /* a bit for each of the latest gaps */
    int64_t longest[2];  /* of those that could be bridged, in this spell and the one before */
    int64_t hold;
    bool against_lower; /* holding keeps nobody waiting but lower priorities, and then costs less */
};

/* Work has come again after the GPU had none of ours for `gap`. */
void aq_note_gap(struct aq_gaps *gaps, int64_t gap);
int64_t aq_hold_for(const struct aq_gaps *gaps);
