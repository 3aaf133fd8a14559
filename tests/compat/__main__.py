"""python -m tests.compat [RUN ...] [-- PYTEST OPTIONS]"""

import argparse
import os
import subprocess
import sys
import time

from packaging.requirements import Requirement

from tests.compat.environment import NotBuilt
from tests.compat.runs import DEFAULT, RUNS
from tests.support.processes import ROOT


def passes(run, options):
    environment = run.environment
    try:
        versions = environment.build()
    except NotBuilt as error:
        print(error, file=sys.stderr)
        return False
    names = sorted({Requirement(line).name for line in environment.libraries})
    print(f"{environment.python_version()},", ", ".join(f"{name} {versions[name]}" for name in names), flush=True)
    command = [environment.interpreter, "-m", "pytest", "-q", "-n4", "--dist=worksteal", *run.tests, *options]
    # mysqlclient takes "localhost" for the default socket, where a developer's own server may be listening.
    variables = run.variables | {"MYSQL_UNIX_PORT": str(environment.folder / "no-socket")}
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode == 0


def main(words):
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("runs", nargs="*", help=f"any of {', '.join(RUNS)}; by default {', '.join(DEFAULT)}")
    names = parser.parse_args(words[:split]).runs or DEFAULT
    if unknown := set(names) - set(RUNS):
        parser.error(f"there is no run named {', '.join(sorted(unknown))}. Choose from {', '.join(RUNS)}.")

    lines, failed = [], False
    for name in names:
        print(f"\n== {name}", flush=True)
        began, passed = time.monotonic(), passes(RUNS[name], words[split + 1 :])
        lines.append(f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s")
        failed |= not passed
    print("", *lines, sep="\n")
    return int(failed)


sys.exit(main(sys.argv[1:]))
