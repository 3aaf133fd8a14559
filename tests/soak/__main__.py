"""Shares the faults out among five sets of servers, and exits with 1 if any guarantee was broken."""

import argparse
import contextlib
import functools
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.soak.rounds import run_round
from tests.support.servers import MariaDB, PgBouncer, Postgres, RabbitMQ, Redis

# The repository, the database of `database=`, and the broker.
SETUPS = {
    "postgresql": (Postgres, MariaDB, Redis),
    "mariadb": (MariaDB, Postgres, None),
    "sqlite": (None, Postgres, None),
    "pgbouncer": (PgBouncer, None, None),
    "rabbitmq": (Postgres, Postgres, RabbitMQ),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--setup", choices=SETUPS, action="append", help="only this one; may be repeated")
    options = parser.parse_args()
    names, folder = options.setup or list(SETUPS), Path(tempfile.mkdtemp(prefix="batch-soak-"))
    faults, problems = Counter(), []
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(kind):
            return kind and stack.enter_context(kind(server(Postgres)) if kind is PgBouncer else kind())

        for index, name in enumerate(names):
            (folder / name).mkdir()
            count = len(range(index, options.faults, len(names)))
            result = run_round(folder / name, f"{options.seed} {name}", count, *map(server, SETUPS[name]))
            print(f"{name}: {result}", *result.problems, sep="\n  ", flush=True)
            faults, problems = faults + result.faults, problems + result.problems
    print(", ".join(f"{count} {name}" for name, count in faults.most_common()))
    if problems:
        sys.exit(f"FAILED: {len(problems)} problems after {faults.total()} faults. The logs are in {folder}.")
    shutil.rmtree(folder)
    print(f"No lost row, duplicate row or stuck job after {faults.total()} faults (seed {options.seed}).")


main()
