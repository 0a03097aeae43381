"""Waiting for conditions. Deadlines are generous, because they only matter when a test fails."""

import time

DEADLINE = 120


def wait_for(condition, what, timeout=DEADLINE, interval=0.25):
    """Returns the first true result of `condition()`.

    A failed assertion in it counts as "not yet". So does a missing field, since a status omits empty ones.
    """
    end = time.monotonic() + timeout
    while True:
        try:
            if last := condition():
                return last
        except (AssertionError, LookupError) as error:
            last = error
        if time.monotonic() > end:
            raise TimeoutError(f"waited {timeout} s for {what}; last saw: {last!r}")
        time.sleep(interval)


def wait_until_equal(read, expected, what, timeout=DEADLINE):
    def matches():
        found = read()
        assert found == expected, f"{found!r}, not {expected!r}"
        return True

    wait_for(matches, what, timeout)
