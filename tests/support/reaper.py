"""Ends the processes and removes the folders that their owner left behind, even if it died by kill -9.

The owner runs this file as a script and tells it, a JSON line at a time, what it holds.
"""

import atexit
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

_lock = threading.Lock()
_reapers = {}  # by owner's pid, so that a forked child gets its own


def hold(thing, signum=signal.SIGKILL):
    """Have a folder (by path) removed, or a process group (by id) sent `signum`, when this process ends."""
    _tell(thing, signum)


def release(thing):
    _tell(thing, None)


def _tell(thing, signum):
    with _lock:
        if os.getpid() not in _reapers:
            # In its own session, so that a signal to the owner's whole group spares it.
            _reapers[os.getpid()] = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
        _reapers[os.getpid()].stdin.write(json.dumps([thing, signum]).encode() + b"\n")


@atexit.register
def _finish():
    if reaper := _reapers.pop(os.getpid(), None):
        reaper.communicate(b"\n")


def _signal_groups(groups):
    """Signal each group, and return those that still exist."""
    left = {}
    for group, signum in groups.items():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signum)
            left[group] = 0
    return left


def _reap(owner):
    held = {}

    def listen():
        while line := sys.stdin.readline().strip():
            thing, signum = json.loads(line)
            held[thing] = signum

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    # A fork of the owner keeps the pipe open, so its end is not the only sign of death.
    while listener.is_alive() and os.getppid() == owner:
        listener.join(0.5)
    listener.join(0.5)

    held = {thing: signum for thing, signum in held.items() if signum}
    groups = {thing: signum for thing, signum in held.items() if isinstance(thing, int)}
    deadline = time.monotonic() + 3
    while (groups := _signal_groups(groups)) and time.monotonic() < deadline:
        time.sleep(0.05)
    _signal_groups(dict.fromkeys(groups, signal.SIGKILL))
    for thing in held:
        if isinstance(thing, str):
            shutil.rmtree(thing, ignore_errors=True)


if __name__ == "__main__":
    _reap(int(sys.argv[1]))
    os._exit(0)  # the listener may still be blocked on stdin
