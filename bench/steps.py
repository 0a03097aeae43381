"""A training loop in which, as in a real one, the host is at most one step ahead of the GPU."""

import time


def waitable(step, new_event):
    """A function that starts `step`, and returns one that waits for it."""

    def start():
        step()
        event = new_event()
        event.record()
        return event.synchronize

    return start


def keep_stepping(start, until):
    """When the loop began and when each step ended, up to the first that ended after `until`."""
    times, wait = [time.monotonic()], start()
    while times[-1] < until:
        wait, wait_for_last = start(), wait
        wait_for_last()
        times.append(time.monotonic())
    wait()
    return times
