"""Us against the code that we replace, in interleaved rounds."""

import csv
import subprocess
import time
from collections import defaultdict
from datetime import date
from decimal import Decimal
from itertools import islice
from statistics import median

import sqlalchemy as sa
from celery import chain, chord

from benchmarks.data import PARTITIONS, ROWS, STEPS, check_table, empty_table, expect, write_file
from benchmarks.rig import at_most, report


def loads(rig, rounds):
    """A million rows into PostgreSQL."""
    path = str(write_file(rig.folder / "payments.csv", ROWS))
    with rig.ours() as ours:
        db, url = ours.db, ours.batch.settings.database_url
        empty_table(db)

        def checked(load):
            seconds = load()
            check_table(db, ROWS)
            return seconds

        psql = ["psql", "-Xq", "-v", "ON_ERROR_STOP=1", url.replace("+psycopg", ""), "-c"]
        copy = [*psql, f"\\copy payments FROM '{path}' CSV HEADER"]
        times = race(
            rounds,
            copy=lambda: checked(lambda: timed(subprocess.run, copy, check=True)),
            rows=lambda: checked(lambda: ours.run("rows", path=path)[0]),
            arrow=lambda: checked(lambda: ours.run("arrow", path=path)[0]),
        )
        times["loop"] = [checked(lambda: timed(sqlalchemy_loop, url, path))]
    show(times, "psql \\copy", "copy")
    show(times, "A SQLAlchemy loop, one round", "loop", "copy")
    show(times, "Ours, a Python function per row", "rows", "copy", 2.0)
    show(times, "Ours, Arrow batches", "arrow", "copy", 1.0)


def units(rig, rounds):
    """Many partitions, and many steps, that do nothing."""
    with rig.canvas() as celery, rig.ours("database") as database, rig.ours("broker") as broker:
        same, total, increment = (celery.tasks[name] for name in ("same", "total", "increment"))

        def fan_out():
            result = chord([same.s(number) for number in range(PARTITIONS)])(total.s())
            expect(result.get(timeout=300, interval=0.005), sum(range(PARTITIONS)))

        def in_sequence():
            result = chain(increment.s(0), *(increment.s() for _ in range(STEPS - 1))).delay()
            expect(result.get(timeout=300, interval=0.005), STEPS)

        def our_sequence():
            seconds, execution = database.run("sequence")
            expect(len(execution.steps), STEPS)
            return seconds

        times = race(
            rounds,
            chord=lambda: timed(fan_out),
            database=lambda: database.fan(PARTITIONS),
            broker=lambda: broker.fan(PARTITIONS),
            chain=lambda: timed(in_sequence),
            sequence=our_sequence,
        )
    show(times, f"A Celery chord of {PARTITIONS:,} on Redis", "chord")
    show(times, "Ours, database mode", "database", "chord", 0.5)
    show(times, "Ours, broker mode", "broker", "chord", 1.0)
    show(times, f"A Celery chain of {STEPS} on Redis", "chain")
    show(times, "Ours, database mode", "sequence", "chain", 0.5)


def race(rounds, **runners):
    """The first round warms everything up and does not count."""
    times = defaultdict(list)
    for _ in range(rounds + 1):
        for name, runner in runners.items():
            times[name].append(runner())
    return {name: seconds[1:] for name, seconds in times.items()}


def show(times, label, name, peer=None, target=None):
    seconds = median(times[name])
    label = f"{label} ({min(times[name]):.2f} to {max(times[name]):.2f} s)"
    if peer is None:
        return report(label, f"{seconds:.2f} s")
    ratio = seconds / median(times[peer])
    return report(label, f"{seconds:.2f} s = {ratio:.2f} x", "" if target is None else at_most(ratio, target, " x"))


def timed(function, *args, **options):
    began = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - began


def sqlalchemy_loop(url, path):
    engine = sa.create_engine(url)
    insert = sa.Table("payments", sa.MetaData(), autoload_with=engine).insert()
    with open(path, newline="") as file:
        rows = (
            row | {"id": int(row["id"]), "amount": Decimal(row["amount"]), "day": date.fromisoformat(row["day"])}
            for row in csv.DictReader(file)
        )
        while chunk := list(islice(rows, 1000)):
            with engine.begin() as connection:
                connection.execute(insert, chunk)
    engine.dispose()
