"""A subprocess in a group of its own, which logs to a file and does not outlive this process."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil

from tests.support import reaper
from tests.support.forks import Fork
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]

# A shell ignores these in a background job, and programs inherit that. PgBouncer would then never stop.
# A handler that does nothing is the same to this process, and is not inherited.
for _signum in (signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(_signum) is signal.SIG_IGN:
        signal.signal(_signum, lambda *_: None)


class Process:
    def __init__(self, command, log_path, *, abort_signal=signal.SIGKILL, forked=False, out_path=None, **options):
        """With `forked`, a `python -m` command starts with the libraries already imported. `Fork` has its options.

        Standard output goes to `out_path` if that is given, and otherwise to the log.
        """
        self.log_path = Path(log_path)
        command = [str(word) for word in command]
        with self.log_path.open("ab") as log, open(out_path or log_path, "ab") as out:
            if forked:
                self._popen = Fork(command, self.log_path, out_path=out_path, **options)
            else:
                streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": log}
                self._popen = subprocess.Popen(command, start_new_session=True, **streams, **options)
        self.pid = self._popen.pid
        self._killed = False
        reaper.hold(self.pid, abort_signal)

    @property
    def running(self):
        return self._popen.poll() is None

    def log(self):
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def children(self):
        """The direct children, as psutil processes."""
        return psutil.Process(self.pid).children() if self.running else []

    def send_signal(self, signum):
        """Signal the main process only."""
        self._popen.send_signal(signum)

    def wait(self, timeout=60):
        """Wait for the main process to end, and return its exit code."""
        return self._popen.wait(timeout)

    def freeze(self):
        """SIGSTOP the group. Every process in it has stopped when this returns."""
        os.killpg(self.pid, signal.SIGSTOP)
        members = self._group()
        wait_until(lambda: all(_has_status(p, psutil.STATUS_STOPPED) for p in members), what=f"{self.pid} to stop")

    def thaw(self):
        os.killpg(self.pid, signal.SIGCONT)

    def kill(self):
        """kill -9 the group and all descendants. They have let go of their sockets and locks when this returns."""
        if self._killed:  # by now the id may be another group's
            return
        # Stopped first, so that none forks or reacts to another's death while they are listed.
        self.signal_group(signal.SIGSTOP)
        victims = self._group()
        if self.running:  # PostgreSQL's backends each leave the group
            victims += psutil.Process(self.pid).children(recursive=True)
        self.signal_group(signal.SIGKILL)
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        self.wait()
        wait_until(lambda: all(_has_status(p, psutil.STATUS_DEAD) for p in victims), what=f"{self.pid} to die")
        self._killed = True
        reaper.release(self.pid)

    def signal_group(self, signum):
        # macOS refuses to signal a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signum)

    def _group(self):
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
                if os.getpgid(pid) == self.pid:
                    members.append(psutil.Process(pid))
        return members


def _has_status(process, status):
    """Whether the process is in that status, or has ended."""
    try:
        current = process.status()
        # The main thread shows as a zombie while the others still hold the process's files.
        return current == status or (current == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return True
