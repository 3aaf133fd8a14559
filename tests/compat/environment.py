"""A virtual environment that stands for an existing app."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from tests.compat import bounds
from tests.support.processes import ROOT

_TEST_TOOLS = bounds.newest(
    *("flask", "flask-sqlalchemy", "gevent", "markdown-it-py", "psutil", "pyyaml", "selenium", "sentry-sdk"),
    *("opentelemetry-instrumentation-celery", "opentelemetry-sdk"),
    *("pytest", "pytest-django", "pytest-timeout", "pytest-xdist"),
)


class NotBuilt(Exception):
    pass


@dataclass(frozen=True)
class Environment:
    name: str
    python: str
    """A version such as 3.14, or the path of an interpreter."""
    libraries: list[str]
    """What the app has before it installs batch-celery."""

    @property
    def folder(self):
        return ROOT / ".venv" / "compat" / self.name

    @property
    def interpreter(self):
        return self.folder / "bin" / "python"

    def build(self):
        """Install the app's libraries, and then batch-celery, which must change none. Returns all versions by name."""
        if not self.interpreter.exists():
            variable = f"PYTHON{self.python.replace('.', '_')}"
            wanted = os.environ.get(variable, self.python)
            _call("uv", "venv", "--no-project", "--no-python-downloads", f"--python={wanted}", self.folder,
                  advice=f"Put python{self.python} on PATH, or set {variable} to its path.")  # fmt: skip
        # uv, because it takes seconds where pip takes a minute.
        _call("uv", "pip", "install", f"--python={self.interpreter}", "--exact", "--upgrade",
              *self.libraries, *_TEST_TOOLS)  # fmt: skip
        before = self._versions()
        # pip, because its resolver is the one that most users have.
        _call("pip", f"--python={self.interpreter}", "install", "--no-compile", "--editable", ROOT)
        after = self._versions()
        changed = {name for name, _ in before.items() ^ after.items()}
        if unwanted := changed - {"batch-celery"}:
            raise NotBuilt(f"Installing batch-celery changed or added {', '.join(sorted(unwanted))}.")
        return after

    def python_version(self):
        return subprocess.check_output([self.interpreter, "--version"], text=True).strip()

    def _versions(self):
        listed = json.loads(_call("uv", "pip", "list", f"--python={self.interpreter}", "--format=json"))
        return {each["name"]: each["version"] for each in listed}


def _call(module, *words, advice=""):
    done = subprocess.run([sys.executable, "-m", module, *words], capture_output=True, text=True)
    if done.returncode:
        raise NotBuilt(done.stderr + advice)
    return done.stdout
