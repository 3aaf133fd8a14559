"""Many partitions, and many steps, that do nothing."""

import time
from functools import partial

from benchmarks.data import PARTITIONS, STEPS, expect
from benchmarks.peers import canvas, dbos, procrastinate
from benchmarks.races import race, show

TOTAL = sum(range(PARTITIONS))


def units(rig, rounds):
    """Partitions against a Celery chord, and steps against a chain, on loopback."""
    _against_canvas(rig, rounds, {"fan": 0.5, "broker_fan": 1.0, "sequence": 0.5}, is_remote=False)


def network(rig, rounds):
    """The same with 1 ms to the database and the broker."""
    _against_canvas(rig, rounds, {"fan": 0.5, "sequence": 1.2}, is_remote=True)


def peers(rig, rounds):
    """The same work with other libraries, and with a chord whose result is awaited with get()."""
    with canvas.start(rig) as celery:
        times = race(rounds, fan=lambda: _checked(lambda n: celery.start_fan(n).get(300), PARTITIONS, TOTAL))
    show(times, f"A Celery chord of {PARTITIONS:,}, with get()", "fan")
    for name, module in (("Procrastinate", procrastinate), ("DBOS", dbos)):
        with module.start(rig) as peer:
            times = race(rounds, fan=partial(time_fan, peer), sequence=partial(time_sequence, peer))
        show(times, f"{name}, {PARTITIONS:,} tasks and a join", "fan")
        show(times, f"{name}, {STEPS} steps", "sequence")


def _against_canvas(rig, rounds, targets, is_remote):
    with (
        canvas.start(rig, is_remote) as celery,
        rig.ours("database", is_remote=is_remote) as database,
        rig.ours("broker", is_remote=is_remote) as broker,
    ):
        times = race(
            rounds,
            chord=lambda: time_fan(celery),
            fan=lambda: database.fan(PARTITIONS),
            broker_fan=lambda: broker.fan(PARTITIONS),
            chain=lambda: time_sequence(celery),
            sequence=database.sequence,
            broker_sequence=broker.sequence,
        )
    for label, peer, ours in (
        (f"A Celery chord of {PARTITIONS:,}", "chord", "fan"),
        (f"A Celery chain of {STEPS}", "chain", "sequence"),
    ):
        show(times, label, peer)
        for mode, name in (("database", ours), ("broker", f"broker_{ours}")):
            show(times, f"Ours, {mode} mode", name, peer, targets.get(name))


def time_fan(peer):
    return _checked(peer.fan, PARTITIONS, TOTAL)


def time_sequence(peer):
    return _checked(peer.sequence, STEPS, STEPS)


def _checked(run, count, wanted):
    began = time.perf_counter()
    expect(run(count), wanted)
    return time.perf_counter() - began
