/* The gate's time constants. docs/contributing/limiter.md says what each one trades. */
#pragma once

#include "os.h"

/* Timing. A segment is a run of launches on one stream between two events. */
#define AQ_SEGMENT_WORK (1 * AQ_MS)
#define AQ_SEGMENT_LAUNCHES 320
#define AQ_SEGMENT_DOORS 24
#define AQ_QUIET_SPELL (1 * AQ_MS) /* after such a gap a program may be doing something else: measure afresh */

/* Work queued on one stream. */
#define AQ_QUEUE_ALONE (8 * AQ_MS)
#define AQ_QUEUE_TAKING_TURNS (6 * AQ_MS)
#define AQ_QUEUE_WITHOUT_DOOR (200 * AQ_US) /* below a higher priority, where queued work cannot be stopped */
#define AQ_QUEUE_LAUNCHES 640
#define AQ_QUEUE_OWN_COMMANDS 256 /* our events and doors, which take places in the driver's queue too */
#define AQ_QUEUE_PATIENCE (100 * AQ_MS)

/* The cap. */
#define AQ_CAP_PERIOD (20 * AQ_MS)          /* one run and one pause */
#define AQ_CREDIT_WINDOW (500 * AQ_MS)      /* unused time is kept for a burst no longer than this */
#define AQ_LONGEST_QUICK_PAUSE (200 * AQ_MS) /* a quick kernel may be what a running one is waiting for */
#define AQ_BEAT (64 * AQ_MS)                 /* on average, between the moments at which ranks resume */

/* Turns. */
#define AQ_QUANTUM (8 * AQ_MS)
#define AQ_LEAST_LEFT_OVER 2 /* percent, that tenants without one divide when the others have booked everything */
#define AQ_LEASE (50 * AQ_MS)
#define AQ_LONGEST_EXCLUSIVE (75 * AQ_MS) /* without progress; then the driver's time-slicing takes over */
#define AQ_LONGEST_DEBT (2 * AQ_SECOND)   /* of waiting, for work that ran on past its turn */
#define AQ_LINGER (100 * AQ_US)           /* a gap between launches that does not give the turn away */
#define AQ_LONGEST_HOLD (2 * AQ_MS)       /* the same towards lower priorities, for gaps that the program often leaves */
#define AQ_DOOR_SPACING (100 * AQ_US)
#define AQ_PARKING_TIME (400 * AQ_US) /* how long a higher priority waits for work to reach the door */
#define AQ_KNOCK_TIME (6 * AQ_US)     /* from a stream's knock until it has tried the door, at most */
#define AQ_KEEPER_NAP (1 * AQ_MS)     /* at most, while work runs */
#define AQ_KEEPER_LATE (5 * AQ_MS)    /* then the doorman lets waiting work through in its place */
#define AQ_DOORMAN_NAP (150 * AQ_US)

/* The floor. How long a tenant must have gone without its booked percent, to go before tenants of each priority. */
#define AQ_ARREARS_BEFORE_LOW (500 * AQ_MS)
#define AQ_ARREARS_BEFORE_NORMAL (1250 * AQ_MS)
#define AQ_ARREARS_BEFORE_HIGH (2 * AQ_SECOND)
#define AQ_LONGEST_ARREARS (4 * AQ_SECOND)

/* Overlap groups. */
#define AQ_SHORTFALL (20 * AQ_MS) /* of its own work, by which a member may fall short, or be ahead */
#define AQ_SHORTFALL_TOLERANCE_PERCENT 5
#define AQ_TRUSTED_WORTH (50 * AQ_US)  /* shorter work often gets through undisturbed, so its best time will do */
#define AQ_FELLOWS_WORK (250 * AQ_MS)  /* for so long after a launch, another member is taken to have work */
#define AQ_TIMING_SPELL (250 * AQ_MS)  /* alone, to time work that has never run by itself */
#define AQ_FIRST_SPELL (4 * AQ_SECOND) /* apart, for a member that is short */
#define AQ_LONGEST_SPELL (60 * AQ_SECOND) /* if it is short again within AQ_RELAPSE */
#define AQ_RELAPSE (2 * AQ_SECOND)

/* Light work: launched so slowly that it would leave the GPU idle for most of its own turn. */
#define AQ_PACE_WINDOW (100 * AQ_MS)
#define AQ_LONGEST_LAUNCH_GAP (200 * AQ_US) /* in a longer gap the host may be waiting for the GPU */
#define AQ_LIGHT_BELOW_PERCENT 45
#define AQ_HEAVY_ABOVE_PERCENT 60
/* Beside tenants that take turns. */
#define AQ_SWITCHING_PERCENT 10    /* of the GPU, that switches of context take for as long as it launches */
#define AQ_LIGHT_PAUSE (6 * AQ_MS) /* beyond its debt, or up to three times that */
#define AQ_LIGHT_CREDIT (100 * AQ_MS)

/* Brief work: steps that fit in one of the driver's time slices, each of which the program waits for. */
#define AQ_BRIEF_STEP (2 * AQ_MS)
#define AQ_BRIEF_LEAD (4 * AQ_QUANTUM) /* of its own work, that one may get ahead of another */
#define AQ_BRIEF_TOLERANCE_PERCENT 8
#define AQ_LEAD_IN_DOUBT (3 * AQ_QUANTUM) /* from here on, each checks its costs */
#define AQ_LONGEST_CHECK (2 * AQ_QUANTUM)
#define AQ_FIRST_PAUSE_AFTER_CHECK (250 * AQ_MS)
#define AQ_LONGEST_PAUSE_AFTER_CHECK (16 * AQ_SECOND)
