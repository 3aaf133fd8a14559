"""A call's change to a loaded object is saved or refused, and never lost."""

import pytest
import sqlalchemy as sa

from batch_celery import ForEach, Skip
from batch_celery.items import OrmWriter, SqlReader, TableWriter
from tests.calls.service import ends
from tests.steps.ledger import Base, Entry


@pytest.fixture
def batch(sqlite_batch):
    with sqlite_batch.repository.read() as connection:
        Base.metadata.create_all(connection)
        connection.execute(sa.insert(Entry), [{"id": 1}, {"id": 2}, {"id": 3}])
    return sqlite_batch


def notes(batch):
    with batch.repository.read() as connection:
        return connection.scalars(sa.select(Entry.note).order_by(Entry.id)).all()


def job(batch, fn, **options):
    return batch.job("job", ForEach("call", SqlReader(sa.select(Entry).where(Entry.note.is_(None))), fn, **options))


def update(rows, ctx):
    ctx.session.execute(sa.update(Entry), rows)


@pytest.mark.parametrize(("concurrency", "is_async"), [(1, False), (3, False), (3, True)])
def test_an_unsaved_change_is_refused_and_the_remedy_works_with_the_same_keys(batch, concurrency, is_async):
    keys, is_mended = set(), False

    def call(entry, ctx):
        keys.add(ctx.idempotency_key)
        if is_mended:
            return {"id": entry.id, "note": "paid"}
        entry.note = "paid"
        return None

    async def call_async(entry, ctx):
        return call(entry, ctx)

    options = {"concurrency": concurrency, "writer": update, "skip": Skip(Exception, limit=9)}
    billing = job(batch, call_async if is_async else call, **options)
    failed = ends(billing.run(), "FAILED", "changed Entry.note, which would not be saved")
    assert "return the item, and give the step writer=OrmWriter()" in failed.error.message

    is_mended = True
    ends(billing.run())
    assert (notes(batch), len(keys)) == (["paid"] * 3, 3)


@pytest.mark.parametrize(("concurrency", "in_list"), [(1, False), (3, False), (3, True)])
def test_a_returned_item_has_its_changes_saved_through_a_restart(batch, concurrency, in_list):
    called = []

    def call(entry, ctx):
        called.append(entry.id)
        if called.count(3) == 1 and entry.id == 3:
            raise OSError("down")
        entry.note = f"paid {entry.id}"
        return [entry, Entry(id=entry.id + 10, note="receipt")] if in_list else entry

    billing = job(batch, call, concurrency=concurrency, size=5, writer=OrmWriter())
    ends(billing.run(), "FAILED", "down")
    assert notes(batch) == [None] * 3
    ends(billing.run())
    assert notes(batch) == ["paid 1", "paid 2", "paid 3"] + ["receipt"] * 3 * in_list
    assert sorted(called) == [1, 2, 3, 3]


def test_a_changed_primary_key_is_refused(batch):
    renumbering = job(batch, lambda entry, ctx: setattr(entry, "id", 9) or entry, concurrency=2, writer=OrmWriter())
    ends(renumbering.run(), "FAILED", "changed Entry.id")


def test_returning_the_changed_object_is_refused_when_there_is_no_writer(batch):
    ends(job(batch, lambda entry, ctx: setattr(entry, "note", "paid") or entry).run(), "FAILED", "Entry.note")


@pytest.mark.parametrize("how", ["merge", "add", "update"])
def test_a_call_in_the_transaction_may_save_its_change(batch, how):
    def call(entry, ctx):
        entry.note = "paid"
        if how == "update":
            ctx.connection.execute(sa.update(Entry).where(Entry.id == entry.id).values(note=entry.note))
        else:
            getattr(ctx.session, how)(entry)

    ends(job(batch, call, writer=None if how == "update" else update).run())
    assert notes(batch) == ["paid"] * 3


def test_setting_the_same_value_is_no_change(batch):
    ends(job(batch, lambda entry, ctx: setattr(entry, "note", None), concurrency=2).run())


@pytest.mark.parametrize(("kind", "writer"), [(dict, TableWriter(Entry, upsert=True)), (Entry, OrmWriter(merge=True))])
def test_results_may_update_the_table_that_is_read(batch, kind, writer):
    ends(job(batch, lambda entry, ctx: kind(id=entry.id, note="paid"), concurrency=2, writer=writer).run())
    assert notes(batch) == ["paid"] * 3
