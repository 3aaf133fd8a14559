"""The keys of what the SQL readers, partitioners and writers store. Waiting jobs depend on them."""

from datetime import date

import pytest
import sqlalchemy as sa

from batch_celery.errors import InputError
from batch_celery.items import SqlReader, TableWriter, date_ranges, key_ranges
from tests.items.owners import Owner
from tests.items.test_sql_reader import customers, orders, read_parts, shop, stored  # noqa: F401

pytestmark = [pytest.mark.parametrize("database_url", ["sqlite"], indirect=True), pytest.mark.usefixtures("shop")]


def test_a_reader_goes_on_from_a_checkpoint_of_version_0_1_0(db):
    reader = Owner(db).open(SqlReader(sa.select(customers)), {"key": ["customers.id"], "after": [2], "through": [5]})
    assert reader.read()["id"] == 3
    assert stored(reader.checkpoint()) == {"key": ["customers.id"], "after": [3], "through": [5]}


@pytest.mark.parametrize("checkpoint", [7, {}, {"offset": 120}])
def test_the_checkpoint_of_another_reader_is_refused(db, checkpoint):
    with pytest.raises(InputError, match="is not one of SqlReader's"):
        Owner(db).open(SqlReader(sa.select(customers)), checkpoint)


def test_partitions_have_the_keys_that_version_0_1_0_gave_them(db):
    reader, first, last = SqlReader(sa.select(customers)), date(2026, 1, 1), date(2026, 2, 1)
    share = {"key": ["customers.id"], "after": [3], "through": [6], "last": [6]}
    ids = {"column": "customers.id", "start": 4, "end": None}
    days = {"start": first, "end": last}
    assert reader.partitions(Owner(db), 2)["2"] == share
    assert key_ranges(customers.c.id)(Owner(db), 2)["2"] == ids
    assert date_ranges(first, last)(Owner(db), 1) == {"2026-01-01": days}
    assert date_ranges(first, last, column=orders.c.day)(Owner(db), 1)["2026-01-01"] == days | {"column": "orders.day"}
    parts = read_parts(db, reader, {"share": share, "ids": ids})
    assert [[row["id"] for row in part] for part in parts] == [[4, 5, 6], [4, 5, 6]]


def test_an_upserting_writer_stores_the_ids_that_were_generated(db):
    with db.begin() as connection:
        writer = Owner(db, connection=connection).open(TableWriter("customers", upsert=True))
        assert writer.checkpoint() is None
        writer.write([{"full_name": "c"}, {"full_name": "d"}])
    assert stored(writer.checkpoint()) == {"generated_ids": {"customers": [[7, 8]]}}
