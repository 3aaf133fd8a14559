"""Starts Python modules as forks of a process that has already imported the libraries.

Importing is most of what a worker costs to start, and the crash tests start hundreds. The owner runs this module, and
asks it a JSON line at a time to start a module or to say how one has ended.
"""

import functools
import gc
import importlib.util
import json
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.waiting import wait_until

_LIBRARIES = """
    batch_celery.public celery.bin.celery celery.apps.worker celery.app.amqp celery.app.log celery.concurrency.prefork
    celery.worker.components celery.worker.consumer celery.worker.strategy kombu.transport.pyamqp kombu.transport.redis
    sqlalchemy.dialects.postgresql sqlalchemy.dialects.mysql
    batch_celery.cli batch_celery.items batch_celery.pipelines
    alembic.config alembic.migration alembic.operations alembic.script
"""
_DRIVERS = ("psycopg", "psycopg2", "pymysql", "MySQLdb")
_lock = threading.Lock()


class Fork:
    """As much of `Popen` as `Process` needs, for a command of the form `python -m MODULE ...`."""

    def __init__(self, command, log_path, *, env, cwd, out_path=None):
        """Standard output goes to `out_path`, or else to the log."""
        assert command[:2] == [sys.executable, "-m"], command
        paths = {"log": str(log_path), "out": str(out_path or log_path), "cwd": str(cwd)}
        self.pid = _ask({"argv": command[2:], "env": env, **paths})
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(self.pid)
        return self.returncode

    def wait(self, timeout):
        wait_until(lambda: self.poll() is not None, timeout, f"process {self.pid} to end")
        return self.returncode

    def send_signal(self, signum):
        if self.poll() is None:
            os.kill(self.pid, signum)


@functools.cache
def _parent():
    command, pipe = [sys.executable, "-u", "-m", __name__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=Path(__file__).parents[2], start_new_session=True)


def _ask(question):
    with _lock:
        parent = _parent()
        parent.stdin.write(json.dumps(question).encode() + b"\n")
        parent.stdin.flush()
        return json.loads(parent.stdout.readline())


def _serve():
    """Returns only in a child, with what it is to run."""
    for name in (*_LIBRARIES.split(), *filter(importlib.util.find_spec, _DRIVERS)):
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        question = json.loads(line)
        if isinstance(question, int):
            ended, status = os.waitpid(question, os.WNOHANG)
            print(json.dumps(os.waitstatus_to_exitcode(status) if ended else None))
        elif os.fork() == 0:
            os.setsid()
            print(os.getpid())  # from here, so that its group exists by the time that the owner knows of it
            return question
    os._exit(0)


def _become(argv, log, out, env, cwd):
    with open(os.devnull) as nothing, open(out, "ab") as output, open(log, "ab") as errors:
        for descriptor, file in enumerate([nothing, output, errors]):
            os.dup2(file.fileno(), descriptor)
    if out != log and not env.get("PYTHONUNBUFFERED"):
        # Buffered as usual, so that a command which forgets to flush shows it.
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [cwd, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = argv
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become(**_serve())
