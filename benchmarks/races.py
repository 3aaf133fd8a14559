"""Timing two or more ways to do the same work, in interleaved rounds."""

import time
from collections import defaultdict

from benchmarks.rig import at_most, report


def race(rounds, **runners):
    """The first round warms everything up and does not count."""
    times = defaultdict(list)
    for _ in range(rounds + 1):
        for name, runner in runners.items():
            times[name].append(runner())
    return {name: seconds[1:] for name, seconds in times.items()}


def show(times, label, name, peer=None, target=None):
    """Other work on the machine can only add time, so each side counts with its best round."""
    seconds = min(times[name])
    label = f"{label} (worst: {max(times[name]):.2f} s)"
    if peer is None:
        return report(label, f"{seconds:.2f} s")
    ratio = seconds / min(times[peer])
    return report(label, f"{seconds:.2f} s = {ratio:.2f} x", "" if target is None else at_most(ratio, target, " x"))


def timed(function, *args, **options):
    began = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - began
