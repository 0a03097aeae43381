/* How a member of an overlap group ends. MPS may fail all of a server's clients if one of them ends while it has
 * work on the GPU, so a member first stops launching and lets its work finish.
 *
 * The control daemon's `terminate_client` is only for work that does not finish. NVIDIA calls it safe, but on an H200
 * it failed the other clients each time that it met a large matmul. */
#pragma once

/* From now on the process drains before a signal or `_exit` ends it, and when it is told that SIGKILL is coming. */
void aq_guard_leaving(void);
/* First at exit, which a program can reach while it drains for a signal. */
void aq_end_if_signalled(void);
/* Last at exit. Launches are not halted here, since the exit handlers that follow may wait for them. */
void aq_finish_work(void);
