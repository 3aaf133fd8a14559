"""The files that a page of the docs tells the reader to write, and a pytest run of their own."""

import os
import re
import sys

from markdown_it import MarkdownIt

from tests.support.processes import ROOT, Process


def write_files_of(page, folder):
    """Save each Python block whose first line is `# NAME.py`."""
    for token in MarkdownIt().parse((ROOT / "docs" / page).read_text(encoding="utf-8")):
        if token.type == "fence" and (named := re.match(r"# (\S+\.py)\n", token.content)):
            path = folder / named[1]
            path.parent.mkdir(exist_ok=True)
            path.write_text(token.content)


def run(command, folder, env=None):
    """Return the exit code and the output of a Python module that is run in `folder`."""
    log = folder / "output.log"
    log.unlink(missing_ok=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | (env or {})
    process = Process([sys.executable, "-m", *command], log, cwd=folder, env=env)
    try:
        return process.wait(150), process.log()
    finally:
        process.kill()
