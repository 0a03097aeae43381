/* The doorman is a thread that watches higher priorities' claims, and shuts and opens the door. It never calls the
 * driver and takes no lock that is held across such a call, so nothing that waits at the door can hold it up. */
#pragma once

#include "door.h"

/* Under the gate's lock. False where the driver cannot do it, so that queues have to be kept short, and for now
 * if another thread is stuck (queuing.h). */
bool aq_door_prepare(struct aq_door *door, struct aq_door_handle *handle, CUcontext context);
