"""The file that is loaded, and the check that it arrived."""

import csv
from datetime import date, timedelta
from decimal import Decimal

STEPS = 200
PARTITIONS = 2_000
ROWS = 1_000_000

TABLE = "CREATE TABLE payments (id bigint PRIMARY KEY, account text, amount numeric(12, 2), day date, memo text)"


def cents(number):
    return number * 7919 % 1_000_000


def write_file(path, rows):
    days = [date(2020, 1, 1) + timedelta(offset) for offset in range(1500)]
    with open(path, "w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "account", "amount", "day", "memo"])
        writer.writerows(
            (n, f"ACC{n % 50_000:06}", Decimal(cents(n)).scaleb(-2), days[n % 1500], f"invoice {n}, batch {n % 97}")
            for n in range(1, rows + 1)
        )
    return path


def empty_table(db):
    db.execute("DROP TABLE IF EXISTS payments")
    db.execute(TABLE)
    db.execute("CHECKPOINT")


def check_table(db, rows):
    found = db.execute("SELECT count(*), sum(amount) * 100, count(DISTINCT day) FROM payments").fetchone()
    expect(found, (rows, sum(map(cents, range(1, rows + 1))), min(rows, 1500)))
    # Left in place, the table would have autovacuum running during the next measurement.
    empty_table(db)


def expect(found, wanted):
    if found != wanted:
        raise AssertionError(f"Wrong result: {found!r} instead of {wanted!r}")
