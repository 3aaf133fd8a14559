"""Holding a process at a named place in its code, so that a test can strike at exactly that moment.

A trap is a file. It catches only the first process to pass, so the one that takes over walks through.
"""

import json
import os
import time
from pathlib import Path

from tests.support.waiting import wait_until


def pass_by(folder, place):
    """Wait here if a trap is set, or raise if it is set to do that."""
    held = Path(folder, f"{place}.held")
    try:
        os.rename(Path(folder, f"{place}.set"), held)
    except FileNotFoundError:
        return
    error = json.loads(held.read_text())
    Path(folder, f"{place}.caught").write_text(f"{os.getpid()}\n")
    while error is None and held.exists():
        time.sleep(0.02)
    if error is not None:
        raise ValueError(error)


class Trap:
    """With `error`, the process raises a ValueError instead of waiting."""

    def __init__(self, folder, place, error=None):
        self.place = place
        self._held, self._caught = Path(folder, f"{place}.held"), Path(folder, f"{place}.caught")
        self._caught.write_text("")
        self._held.write_text(json.dumps(error))
        self._held.rename(Path(folder, f"{place}.set"))

    @property
    def sprung(self):
        return self._caught.read_text().endswith("\n")

    def wait(self):
        """Wait until a process is caught, and return its id."""
        __tracebackhide__ = True
        wait_until(lambda: self.sprung, what=f"a process to reach {self.place!r}")
        return int(self._caught.read_text())

    def release(self):
        self._held.unlink()
