"""A process that a test starts, and that does not outlive it."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

# A shell script that kills a process group when its input ends. That happens when this process ends, even by kill -9.
_WATCHER = 'read _; kill -s KILL -- "-$0"'


class LocalProcess:
    """Starts `command` in a process group of its own, with its output in `log_path`. Leaving `with` kills it."""

    def __init__(self, command: Sequence[object], log_path: Path, *, name: str | None = None) -> None:
        self.command, self.log_path = [str(word) for word in command], log_path
        self.name = name or Path(self.command[0]).name
        self.start()

    def start(self) -> None:
        """Start it again, after `stop` or `kill`. The log begins anew."""
        with self.log_path.open("wb") as log:
            self._process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self.pid = self._process.pid
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, str(self.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def log(self) -> str:
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def wait_for_log(self, text: str, timeout: float = 60) -> None:
        """Fails as soon as the process has ended without logging `text`."""
        deadline = time.monotonic() + timeout
        while self.running and text not in self.log() and time.monotonic() < deadline:
            time.sleep(0.02)
        if text not in (log := self.log()):
            how = f"ran for {timeout:g} s" if self.running else f"exited with {self._process.returncode}"
            raise AssertionError(f"{self.name} {how} and did not log {text!r}:\n{log[-4000:]}")

    def send_signal(self, signum: int) -> None:
        """Signal the main process only."""
        self._process.send_signal(signum)

    def stop(self, timeout: float = 60) -> int:
        """Send SIGTERM, which for a worker is a warm shutdown, and return the exit code."""
        self._process.terminate()
        try:
            return self._process.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """kill -9 the whole group, as when a machine is lost."""
        if self._watcher.returncode is not None:
            return  # By now the id may be another group's.
        # macOS refuses to signal a group of zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._watcher.communicate()
        self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
