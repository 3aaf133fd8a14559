"""SqlReader holds only a few megabytes, however large the rows are."""

import tracemalloc

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery.items import SqlReader
from tests.items.owners import Owner

SMALL, LARGE, SIZE = 30, 60, 1 << 20


class Base(orm.DeclarativeBase):
    pass


class Document(Base):
    __tablename__ = "documents"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    text = orm.mapped_column(sa.Text(2 * SIZE).with_variant(sa.Text, "postgresql"))
    data = orm.mapped_column(sa.JSON)
    raw = orm.mapped_column(sa.LargeBinary(2 * SIZE))


@pytest.mark.parametrize("select", [sa.select(Document), sa.select(Document.__table__)], ids=["objects", "dicts"])
def test_large_rows_after_small_ones_are_read_a_few_at_a_time(db, select):
    Base.metadata.create_all(db)
    large = [{"text": "x" * SIZE}, {"data": ["x" * SIZE]}, {"raw": b"x" * SIZE}]
    with db.begin() as connection:
        for n in range(SMALL + LARGE):
            connection.execute(sa.insert(Document), {"id": n + 1} | (large[(n - SMALL) // 20] if n >= SMALL else {}))
    reader, ids = Owner(db).open(SqlReader(select)), []
    tracemalloc.start()
    try:
        while item := reader.read():
            ids.append(item["id"] if isinstance(item, dict) else item.id)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ids == list(range(1, SMALL + LARGE + 1))
    assert peak < 35 * SIZE
