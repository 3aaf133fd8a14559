"""Shares the faults out among five sets of servers, and exits with 1 if any guarantee was broken."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.soak.setups import SETUPS, run_setup


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setup", choices=SETUPS, action="append", help="only this one; may be repeated")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="setups at a time (default: one a core)")
    options = parser.parse_args()
    names, folder = options.setup or list(SETUPS), Path(tempfile.mkdtemp(prefix="batch-soak-"))
    faults, problems = Counter(), []
    # A new process for each setup, so that none inherits another's threads.
    with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as pool:
        rounds = {}
        for index, name in enumerate(names):
            count = len(range(index, options.faults, len(names)))
            rounds[pool.submit(run_setup, name, folder / name, options.seed, count)] = name
        for ended in as_completed(rounds):
            name, result = rounds[ended], ended.result()
            print(f"{name}: {result}", *result.problems, sep="\n  ", flush=True)
            faults, problems = faults + result.faults, problems + result.problems
    print(", ".join(f"{count} {name}" for name, count in faults.most_common()))
    if problems:
        sys.exit(f"FAILED: {len(problems)} problems after {faults.total()} faults. The logs are in {folder}.")
    shutil.rmtree(folder)
    print(f"No lost row, duplicate row or stuck job after {faults.total()} faults (seed {options.seed}).")


main()
