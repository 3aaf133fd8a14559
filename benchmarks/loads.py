"""A CSV file into PostgreSQL."""

import csv
from datetime import date
from decimal import Decimal
from itertools import islice

import sqlalchemy as sa

from benchmarks.data import ROWS, check_table, empty_table, write_file
from benchmarks.races import race, show, timed
from benchmarks.rig import psql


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

        copy = f"\\copy payments FROM '{path}' CSV HEADER"
        times = race(
            rounds,
            copy=lambda: checked(lambda: timed(psql, url, copy)),
            rows=lambda: checked(lambda: ours.run("rows", path=path)[0]),
            arrow=lambda: checked(lambda: ours.run("arrow", path=path)[0]),
        )
        times["loop"] = [checked(lambda: timed(sqlalchemy_loop, url, path))]
    show(times, "psql \\copy", "copy")
    show(times, "A SQLAlchemy loop, one round", "loop", "copy")
    show(times, "Ours, a Python function per row", "rows", "copy", 1.5)
    show(times, "Ours, Arrow batches", "arrow", "copy", 1.0)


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
