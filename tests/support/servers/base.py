"""What every throwaway server has: a reserved port, a folder, an unprivileged user and a life cycle."""

import contextlib
import glob
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import reaper
from tests.support.processes import Process
from tests.support.waiting import wait_until

HOST = "127.0.0.1"


class NotInstalled(Exception):
    """A server's program is not on this machine."""


def find_program(name, package, *folders):
    """Look in `folders` (glob patterns, the last match first), on PATH, then in sbin, which PATH often lacks."""
    preferred = [match for folder in folders for match in sorted(glob.glob(folder), reverse=True)]
    path = os.pathsep.join([*preferred, *os.get_exec_path(), "/usr/local/sbin", "/usr/sbin"])
    if found := shutil.which(name, path=path):
        return Path(found)
    raise NotInstalled(f"{name} is not installed (on Debian: apt-get install {package})")


class Port:
    """A free loopback TCP port that no other `Port`, in any process, gets until this one is released.

    The lock is the UDP port of the same number: it is held while a server is down, and goes with its process.
    """

    # Below the ephemeral range, from which any outgoing connection could take a stopped server's port.
    RANGE = range(20000, 32000)

    def __init__(self):
        # Not the global generator, which tests seed.
        for number in random.SystemRandom().sample(self.RANGE, 200):
            lock = socket.socket(type=socket.SOCK_DGRAM)
            try:
                lock.bind((HOST, number))
                with socket.socket() as probe:
                    probe.bind((HOST, number))
            except OSError:
                lock.close()
            else:
                self.number, self._lock = number, lock
                return
        raise OSError(f"Found no free port on {HOST} in {self.RANGE}.")

    def release(self):
        self._lock.close()

    def __enter__(self):
        return self.number

    def __exit__(self, *error):
        self.release()


class Server:
    """`stop` and `kill` keep the port and the data for the next `start`. `close`, or leaving `with`, removes them."""

    stop_signal = signal.SIGTERM
    abort_signal = signal.SIGKILL  # the quickest end that leaves nothing outside the folder

    def __init__(self):
        self.process = None
        self._initialised = False
        self._cleanup = contextlib.ExitStack()
        self.port = self._cleanup.enter_context(Port())
        self.folder = Path(tempfile.mkdtemp(prefix=f"batch-{type(self).__name__.lower()}-"))
        reaper.hold(str(self.folder))
        self._cleanup.callback(reaper.release, str(self.folder))
        self._cleanup.callback(shutil.rmtree, self.folder)
        # A bare environment, so that PGPORT, RABBITMQ_NODENAME and the like cannot point at a real service.
        self._env = {"PATH": os.pathsep.join(os.get_exec_path()), "HOME": str(self.folder), "LC_ALL": "C"}
        self._options = {"cwd": self.folder, "env": self._env}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @property
    def running(self):
        return self.process is not None and self.process.running

    def start(self):
        """Start the server unless it is running, and wait until it answers."""
        if self.running:
            return self
        if not self._initialised:
            self._initialise()
            self._initialised = True
        self.kill()  # whatever a crash left
        self.process = Process(
            self._command(), self.folder / "server.log", abort_signal=self.abort_signal, **self._options
        )
        try:
            wait_until(lambda: not self.running or self._answers(), 120, f"{type(self).__name__} to answer")
            if not self.running:
                raise RuntimeError(f"{type(self).__name__} exited with {self.process.wait()} as it started.")
        except BaseException as error:
            error.add_note(self.log()[-4000:])
            self.kill()
            raise
        return self

    def stop(self):
        """Shut down cleanly, dropping any clients."""
        self._end(self.stop_signal)

    def kill(self):
        """kill -9 all of the server's processes."""
        if self.process:
            self.process.kill()

    def restart(self):
        self.stop()
        self.start()

    def log(self):
        return self.process.log() if self.process else ""

    def close(self):
        with self._cleanup:
            self._end(self.abort_signal)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error):
        self.close()

    def _end(self, signum):
        try:
            if self.running and signum != signal.SIGKILL:
                self.process.send_signal(signum)
                self.process.wait()
        finally:
            self.kill()

    def _run(self, *command):
        """Run one of the server's tools as the server's user."""
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **self._options)
        if done.returncode:
            raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}")

    def _write(self, name, text):
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o644)  # for the server's user, whatever the umask
        return path

    def _initialise(self):
        """Fill the folder before the first start."""

    def _command(self):
        raise NotImplementedError

    def _answers(self):
        raise NotImplementedError
