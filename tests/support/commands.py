"""`celery batch` as a user runs it: a process of its own."""

import json
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Command(Process):
    """Standard output goes to `out_path`, and standard error to the log."""

    def __init__(self, words, folder, env, *, forked=True):
        self.out_path = Path(folder) / f"command-{uuid.uuid4().hex[:8]}.out"
        self.out_path.touch()
        log_path = self.out_path.with_suffix(".err")
        super().__init__(words, log_path, forked=forked, out_path=self.out_path, cwd=folder, env=env)

    def wait_for(self, text):
        def said():
            return self.out_path.read_text() + self.log()

        wait_until(lambda: text in said() or not self.running, what=f"the command to say {text!r}")
        assert text in said()

    def result(self):
        return Result(self.wait(120), self.out_path.read_text(), self.log())


class Commands:
    """Runs `celery -A app batch ...` in `folder`, with `env` added. Kills what is left on exit."""

    def __init__(self, app, folder, **env):
        self.app, self.folder, self.env = app, folder, env
        self._started = []

    def start(self, *words):
        command = [sys.executable, "-m", "celery", "-A", self.app, "batch", *words]
        self._started.append(Command(command, self.folder, os.environ | {"PYTHONPATH": str(ROOT)} | self.env))
        return self._started[-1]

    def __call__(self, *words):
        return self.start(*words).result()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for command in self._started:
            command.kill()
