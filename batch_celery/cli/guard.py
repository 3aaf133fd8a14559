"""Runs a worker until standard input closes, which happens when the command that started it ends or dies.

This script leads its own process group. It ends by killing the group, so that no pool process is left behind.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE = 10.0
"""The seconds that a warm shutdown may take."""


def main(command: list[str]) -> None:
    over = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: over.set())
    worker = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def watch_worker() -> None:
        worker.wait()
        over.set()

    def watch_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        over.set()

    for watch in (watch_worker, watch_parent):
        threading.Thread(target=watch, daemon=True).start()
    over.wait()
    if (code := worker.returncode) is not None:
        print(
            f"The worker was killed by signal {-code}." if code < 0 else f"The worker exited with {code}.", flush=True
        )
    worker.terminate()
    with suppress(subprocess.TimeoutExpired):
        worker.wait(GRACE)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
