"""A PostgreSQL table to files."""

import csv
import filecmp
import os
from unittest.mock import patch

import psycopg

from batch_celery import Status
from benchmarks.data import ROWS, cents, empty_table, expect, write_file
from benchmarks.races import race, show, timed
from benchmarks.rig import libpq_url, psql

DICT_ROWS = 300_000
PAGE_ROWS = 5000


def exports(rig, rounds):
    """A table to CSV as dicts, in one process."""
    with rig.ours(nodes=1) as ours:
        wanted, path = fill_table(ours.db, rig.folder, DICT_ROWS), rig.folder / "export.csv"

        def run():
            execution = ours.batch.jobs["export_rows"].run({"path": str(path)}, new=True)
            expect((execution.status, execution.error), (Status.COMPLETED, None))

        times = race(
            rounds,
            loop=lambda: checked(timed(keyset_loop, ours.batch.settings.database_url, path), path, wanted),
            ours=lambda: checked(timed(run), path, wanted),
        )
    show(times, f"{DICT_ROWS:,} rows by keyset pages and csv.writer", "loop")
    show(times, "Ours, SqlReader and CsvWriter", "ours", "loop", 1.5)


def arrow_exports(rig, rounds):
    """A million rows to one CSV or Parquet file, by Arrow batches on two slots."""
    with patch.dict(os.environ, BENCH_ARROW_EXPORTS="1"), rig.ours() as ours:
        wanted, path = fill_table(ours.db, rig.folder, ROWS), rig.folder / "export.csv"
        url, copy = ours.batch.settings.database_url, f"\\copy payments TO '{path}' CSV HEADER"

        def to_parquet():
            seconds, _ = ours.run("export_parquet", path=str(file := path.with_suffix(".parquet")))
            check_parquet(file)
            return seconds

        times = race(
            rounds,
            copy=lambda: checked(timed(psql, url, copy), path, rig.folder / "payments.csv"),
            csv=lambda: checked(ours.run("export_csv", path=str(path))[0], path, wanted),
            parquet=to_parquet,
        )
    show(times, "psql \\copy to a file", "copy")
    show(times, "Ours, to CSV", "csv", "copy", 1.5)
    show(times, "Ours, to Parquet", "parquet", "copy", 1.5)


def fill_table(db, folder, rows):
    """Returns a file with the rows as `csv.writer` writes them."""
    data = write_file(folder / "payments.csv", rows).read_bytes()
    empty_table(db)
    with db.cursor().copy("COPY payments FROM STDIN CSV HEADER") as copy:
        copy.write(data)
    db.execute("VACUUM ANALYZE payments")
    db.execute("CHECKPOINT")
    (wanted := folder / "wanted.csv").write_bytes(data.replace(b"\n", b"\r\n"))
    return wanted


def checked(seconds, path, wanted):
    expect(filecmp.cmp(path, wanted, shallow=False), True)
    path.unlink()
    return seconds


def check_parquet(path):
    # Imported late, so that the other parts do not have Arrow in their memory.
    import pyarrow.compute as pc
    from pyarrow import parquet

    table = parquet.read_table(path)
    expect(table["id"].to_pylist() == list(range(1, ROWS + 1)), True)
    expect(pc.sum(table["amount"]).as_py() * 100, sum(map(cents, range(1, ROWS + 1))))
    expect([len(table[name].unique()) for name in ("account", "day", "memo")], [50_000, 1500, ROWS])
    path.unlink()


def keyset_loop(url, path):
    with psycopg.connect(libpq_url(url), autocommit=True) as db, open(path, "w", newline="") as file:
        writer, last = csv.writer(file), 0
        writer.writerow(["id", "account", "amount", "day", "memo"])
        while rows := db.execute(
            "SELECT * FROM payments WHERE id > %s ORDER BY id LIMIT %s", [last, PAGE_ROWS]
        ).fetchall():
            writer.writerows(rows)
            last = rows[-1][0]
