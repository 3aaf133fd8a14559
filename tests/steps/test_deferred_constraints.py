"""A row that only the commit rejects is skipped and named like any other."""

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Skip, current_step
from batch_celery.items import TableWriter
from tests.conftest import open_batch

pytestmark = pytest.mark.parametrize("database_url", ["sqlite", "postgresql"], indirect=True)

SKIP = Skip(sa.exc.IntegrityError, limit=9)
INSERT = sa.text("INSERT INTO staff VALUES (:id, :boss)")


@pytest.fixture
def staff(db):
    with db.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE staff (id INTEGER PRIMARY KEY, boss INTEGER REFERENCES staff DEFERRABLE INITIALLY DEFERRED)"
        )

    def ids():
        with db.connect() as connection:
            return list(connection.scalars(sa.text("SELECT id FROM staff ORDER BY id")))

    return ids


def load(bosses, writer, **options):
    rows = [{"id": number, "boss": boss} for number, boss in enumerate(bosses, 1)]
    return Chunk("load", lambda ctx: rows, writer, resume="count", size=5, **options)


@pytest.mark.parametrize("writer", [TableWriter("staff"), lambda rows, ctx: ctx.connection.execute(INSERT, rows)])
def test_orphans_are_skipped_and_a_row_may_still_refer_to_a_later_one(batch, staff, writer):
    execution = batch.job("job", load([3, 99, 5, 2, None, 1, 98, 6], writer, skip=SKIP)).run()

    assert (execution.error, staff()) == (None, [1, 3, 5, 6, 8])
    assert [(each.position, each.error_type) for each in execution.skips()] == [
        (position, "IntegrityError") for position in (2, 4, 7)
    ]


def test_without_skip_the_error_names_the_orphan(batch, staff):
    execution = batch.job("job", load([None] * 6 + [99, None], TableWriter("staff"))).run()

    assert ("position 7" in execution.error.message, staff()) == (True, [1, 2, 3, 4, 5])


@pytest.mark.parametrize("keeps", [True, False])
def test_an_orphan_that_the_processor_writes_is_skipped(batch, staff, keeps):
    def process(row):
        current_step().connection.execute(INSERT, row)
        return row if keeps else None

    execution = batch.job("job", load([None, 99, 1], lambda rows, ctx: None, processor=process, skip=SKIP)).run()

    assert (staff(), [each.position for each in execution.skips()]) == ([1, 3], [2])


def test_an_orphan_in_a_database_of_the_steps_own_is_skipped(staff, database_url, tmp_path):
    with open_batch(f"sqlite:///{tmp_path}/repository.sqlite3") as batch:
        step = load([None, 99, 1], TableWriter("staff"), skip=SKIP, database=database_url)
        assert (batch.job("job", step).run().counts.skipped, staff()) == (1, [1, 3])
