"""python -m benchmarks [PART ...]: run it on a machine that is doing nothing else."""

import argparse

from benchmarks import calls, exports, formats, growth, loads, orms, overhead, pages, plans, storage, units, writes
from benchmarks.rig import Rig

PARTS = {
    part.__name__: part
    for part in (
        loads.loads,
        writes.upsert,
        writes.mariadb,
        exports.exports,
        exports.arrow_exports,
        orms.orm_objects,
        orms.django_models,
        storage.storage,
        units.units,
        units.network,
        units.peers,
        calls.calls,
        overhead.traffic,
        overhead.idle,
        growth.history,
        pages.pages,
        growth.memory,
        formats.formats,
        growth.nodes,
        plans.throughput,
        plans.plans,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"there is no part named {unknown.pop()!r}; the parts are {', '.join(PARTS)}")

with Rig() as rig:
    for name in arguments.parts or PARTS:
        print(f"\n{name}: {PARTS[name].__doc__}", flush=True)
        PARTS[name](rig, arguments.rounds)
