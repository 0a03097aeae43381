/* Hands out our hooks to programs that look driver functions up at run time. */
#pragma once

#include "driver.h"

/* Replaces the function that the driver has put in `*function`, if it is exactly one that we hook. */
CUresult aq_substitute(CUresult status, void **function);
