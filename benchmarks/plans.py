"""Very many partitions that do nothing."""

import psutil

from benchmarks.data import PARTITIONS
from benchmarks.races import race
from benchmarks.rig import at_most, report


def plans(rig, rounds):
    """The cost of a partition in a small plan and in a large one."""
    for mode, count in (("broker", 100_000), ("database", 1_000_000)):
        with rig.ours(mode) as ours:
            small = min(race(rounds, fan=lambda: ours.fan(PARTITIONS))["fan"]) / PARTITIONS
            seconds = ours.fan(count)
            planning, stored = ours.db.execute(_PLANNING_AND_SIZE).fetchone()
            peak = ours.largest_process()
        ratio = seconds / count / small
        report(f"{count:,} partitions, {mode} mode", f"{seconds:.0f} s")
        figure = f"{seconds / count * 1000:.2f} ms = {ratio:.2f} x"
        report(f"One of them, against one of {PARTITIONS:,}", figure, at_most(ratio, 1.5, " x"))
        report("Until the first starts", f"{planning.total_seconds():.1f} s")
        report("Largest process, and the table with its indexes", f"{peak:.0f} MB, {stored / 1e6:.0f} MB")


_PLANNING_AND_SIZE = """
    SELECT min(started_at) FILTER (WHERE partition_name IS NOT NULL) - min(created_at),
           pg_total_relation_size('batch_unit')
    FROM batch_unit WHERE execution_id = (SELECT max(id) FROM batch_execution)
"""


def throughput(rig, rounds, count=10_000):
    """The most partitions a second, and what each costs the database, as workers are added."""
    for nodes in (1, 2, 4, 8):
        with rig.ours(nodes=nodes) as ours:
            before = _server_seconds(rig)
            seconds = ours.fan(count)
            each = (_server_seconds(rig) - before) / count
        report(
            f"{nodes} one-slot nodes: {each * 1000:.2f} ms of the server's CPU each", f"{count / seconds:.0f} a second"
        )


def _server_seconds(rig):
    """The CPU time of PostgreSQL's processes, with that of those that have ended."""
    server = psutil.Process(rig.postgres.process.pid)
    return sum(sum(process.cpu_times()[:4]) for process in (server, *server.children()))
