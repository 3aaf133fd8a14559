"""Waiting on a condition, for tests that must not sleep for a guessed time."""

import time


def wait_until(predicate, timeout=60, what="the condition"):
    """Call `predicate` until it gives a truthy value, and return that value. Its errors are not caught."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := predicate()):
        if time.monotonic() >= deadline:
            # Not TimeoutError, which a test may be expecting from the code under test.
            raise AssertionError(f"Waited {timeout} s for {what}; the last value was {value!r}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
