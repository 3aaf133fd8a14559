"""A write that fails the step says which record caused it."""

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Skip, Status
from batch_celery.items import CsvReader, TableWriter
from batch_celery.items.arrow import ArrowCsvReader


@pytest.fixture
def load(batch, db, tmp_path):
    with db.begin() as connection:
        connection.execute(sa.text("CREATE TABLE payments (id INTEGER PRIMARY KEY, cents INTEGER)"))

    def run(changes, reader=CsvReader, **options):
        """Load 200 rows, the one with id N on line N + 1, and return the error."""
        path = tmp_path / "payments.csv"
        path.write_text("id,cents\n" + "".join(f"{changes.get(n, f'{n},5')}\n" for n in range(1, 201)))
        step = Chunk("load", reader=reader(path), writer=TableWriter("payments"), size=500, **options)
        execution = batch.job("load", step).run()
        assert execution.status is Status.FAILED
        with db.connect() as connection:
            assert connection.scalar(sa.text("SELECT count(*) FROM payments")) == 0
        return execution.error

    return run


@pytest.mark.parametrize("reader", [CsvReader, ArrowCsvReader])
def test_a_duplicate_key_is_blamed_on_its_second_row(load, reader):
    error = load({137: "12,5"}, reader)

    assert error.type == "IntegrityError"
    assert error.message.endswith("payments.csv, line 138.")


def test_filtered_rows_do_not_shift_the_line(load):
    error = load({151: "151,lots"}, processor=lambda row: row if int(row["id"]) % 2 else None)

    assert "'cents'" in error.message
    assert error.message.endswith("payments.csv, line 152.")


def test_a_fatal_row_is_found_behind_a_skipped_one(load):
    error = load({20: "20,lots", 137: "12,5"}, skip=Skip(ValueError, limit=5))

    assert error.type == "IntegrityError"
    assert error.message.endswith("payments.csv, line 138.")
