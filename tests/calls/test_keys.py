"""An item keeps its key, and no other item gets it."""

import contextlib
import threading

import pytest
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import scoped_session, sessionmaker

from batch_celery import BadRecord, Batch, Decider, Flow, ForEach, Partitioned, Skip, Tasklet, end
from batch_celery.items import CsvReader, Grouped, SqlReader
from batch_celery.runtime.chunk.calls.naming import Naming
from tests.calls.service import Service, ends
from tests.steps.ledger import Entry
from tests.waiting.crank import Crank

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def failing_once_at(bad, after=()):
    def behave(item, ctx):
        if item == bad and bad not in service.repeated:
            service.wait_for(*after)
            raise OSError("down")

    return (service := Service(behave))


def by(field, service):
    return lambda row, ctx: service(row[field], ctx)


def add_entries(db, ids):
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": each, "note": "a"} for each in ids])


def test_rows_that_came_or_went_change_no_key(batch, db, stored):
    add_entries(db, [10, 20, 30, 40, 50, 60])
    service = failing_once_at(30, after=[40, 50, 60])
    reader = SqlReader(sa.select(Entry.id, Entry.note).order_by(Entry.note))
    job = batch.job("job", ForEach("call", reader, by("id", service), concurrency=4, size=2, writer=service.write))

    ends(job.run(), "FAILED")
    add_entries(db, [25])
    with db.begin() as connection:
        connection.execute(sa.delete(Entry).where(Entry.id == 10))
    ends(job.run())
    assert (service.written, service.repeated) == ([10, 20, 25, 30, 40, 50, 60], [30])
    assert service.keys_are_one_to_one()

    ends(job.run(new=True))
    assert len({key for _, key in service.calls}) == 7 + 6


@on_sqlite
def test_a_finished_row_is_not_called_again_although_its_key_has_changed(batch, db, stored):
    add_entries(db, [1, 2, 3])
    service, today = failing_once_at(1, after=[2, 3]), ["Monday"]
    options = {"key": lambda row: (row["id"], *today), "concurrency": 3, "writer": service.write}
    job = batch.job("job", ForEach("call", SqlReader(sa.select(Entry.id)), by("id", service), **options))

    ends(job.run(), "FAILED")
    today[0] = "Tuesday"
    ends(job.run())
    assert (service.written, service.repeated) == ([1, 2, 3], [1])


@on_sqlite
@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_row_that_the_writer_moves_ahead_of_the_reader_is_not_called_again(batch, db, stored, concurrency):
    add_entries(db, range(1, 40))
    with db.begin() as connection:
        connection.execute(sa.insert(Entry).values(id=99, note="z"))

    def write(results, ctx):
        ctx.connection.execute(sa.update(Entry).where(Entry.id.in_([each["id"] for each in results])).values(note="b"))

    service, reader = Service(), SqlReader(sa.select(Entry.id, Entry.note).order_by(Entry.note), page_size=2)
    step = ForEach("call", reader, by("id", service), concurrency=concurrency, size=2, writer=write)

    assert ends(batch.job("job", step).run()).counts.read == 40
    assert (len(service.calls), service.repeated) == (40, [])


@on_sqlite
@pytest.mark.parametrize(
    ("shape", "change", "message"),
    [
        ("rows", {"id": Entry.id + 50}, "by which it reads"),
        ("own key", {"note": "x"}, "could then be read twice"),
        ("groups", {"note": "x"}, "could then be read twice"),
        ("shares", {"note": Entry.note + "!!!"}, "by two partitions"),
    ],
)
def test_a_write_that_would_repeat_a_call_fails_although_the_reader_has_gone_on(
    batch, db, stored, shape, change, message
):
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": n, "note": f"n{n}"} for n in [*range(1, 7), 99]])
        connection.execute(sa.insert(Entry).values(id=100, note="z"))

    def call(item, ctx):
        return (item[0] if shape == "groups" else item)["id"]

    def write(ids, ctx):
        ctx.connection.execute(sa.update(Entry).where(Entry.id.in_(ids), Entry.id < 7).values(change))

    rows, options = sa.select(Entry.id, Entry.note), {"concurrency": 2, "size": 1, "writer": write}
    if shape == "own key":
        rows, options["key"] = rows.order_by(Entry.note), lambda row: (row["id"], row["note"])
    reader = SqlReader(rows, page_size=1)
    step = ForEach("call", Grouped(reader, by="note") if shape == "groups" else reader, call, **options)
    if shape == "shares":
        step = Partitioned(step, by=lambda row: row["note"], grid_size=2)

    ends(batch.job("job", step).run(), "FAILED", message)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_finished_call_reaches_the_writer_although_its_row_has_left_the_input(batch, db, stored, concurrency):
    add_entries(db, range(1, 9))
    service, errors = Service(), [OSError("down")]

    def write(results, ctx):
        if errors:
            raise errors.pop()
        service.write(results, ctx)

    unpaid = SqlReader(sa.select(Entry.id).where(Entry.note == "a"))
    job = batch.job("job", ForEach("call", unpaid, by("id", service), concurrency=concurrency, writer=write))

    ends(job.run(), "FAILED", "down")
    paid = sorted(service.finished)
    with db.begin() as connection:
        connection.execute(sa.update(Entry).where(Entry.id.in_(paid)).values(note="paid"))
    totals = ends(job.run()).steps["call"].totals
    assert service.written == [n for n in range(1, 9) if n not in paid] + paid
    assert (service.repeated, totals.read, totals.written) == ([], 8, 8)


def test_equal_lines_have_keys_of_their_own_and_keep_them_when_the_file_is_mended(sqlite_batch, tmp_path):
    (path := tmp_path / "in.csv").write_text("card,cents\na,1\na,1\nbad,2\nx,?\na,1\nc,3\n")
    service = failing_once_at("bad", after=["c"])
    options = {"concurrency": 4, "size": 2, "writer": service.write, "skip": Skip(BadRecord, limit=1)}
    reader = CsvReader(path, {"card": str, "cents": int})
    job = sqlite_batch.job("job", ForEach("call", reader, by("card", service), **options))

    ends(job.run(), "FAILED", "line 4")
    path.write_text(path.read_text().replace("bad,2\n", ""))
    assert ends(job.run()).steps["call"].totals.read_skips == 1
    assert service.written == ["a", "a", "a", "c"]
    assert len(service.calls) == len({key for _, key in service.calls}) == 5


def test_an_edited_line_whose_call_has_finished_is_not_called_again(sqlite_batch, tmp_path):
    (path := tmp_path / "in.csv").write_text("card,name\nbad,x\na,Ada\nb,Bob\n")
    service = failing_once_at("bad", after="ab")
    step = ForEach("call", CsvReader(path), by("card", service), concurrency=3, writer=service.write)
    job = sqlite_batch.job("job", step)

    ends(job.run(), "FAILED", "line 2")
    path.write_text("card,name\ngood,x\na,Ada\nb,Robert\n")
    ends(job.run(), "FAILED", "Put the input back")
    path.write_text("card,name\ngood,x\na,Ada\nb,Bob\nc,Cy\n")
    ends(job.run())
    assert (service.written, service.repeated) == (["good", "a", "b", "c"], [])


@pytest.mark.parametrize("resume", ["count", "start"])
@pytest.mark.parametrize("twin", [2, 9], ids=["in one chunk", "after a restart"])
def test_two_items_with_one_key_are_refused_before_the_second_call(sqlite_batch, resume, twin):
    rows = [{"id": n, "customer": 1 if n == twin else n} for n in range(1, 11)]
    service = failing_once_at(3)

    def read(ctx):
        return [row for row in rows if resume == "count" or row["id"] not in service.written]

    options = {"key": lambda row: row["customer"], "resume": resume, "size": 2, "writer": service.write}
    job = sqlite_batch.job("job", ForEach("call", read, by("id", service), **options))

    job.run()
    ends(job.run(), "FAILED", "has the same key as")
    assert twin not in dict(service.calls)
    rows[twin - 1]["customer"] = twin
    job.run()
    ends(job.run()) if twin == 2 else None
    assert (service.written, service.repeated) == (list(range(1, 11)), [3])


def test_with_resume_start_finished_items_that_come_again_are_passed_over(sqlite_batch):
    service = failing_once_at(9)
    job = sqlite_batch.job("job", service.step(12, resume="start", size=2))

    ends(job.run(), "FAILED")
    assert ends(job.run()).steps["call"].totals.read == 12
    assert (service.written, service.repeated) == (list(range(1, 13)), [9])


def test_another_item_in_a_finished_calls_position_is_refused(sqlite_batch):
    rows, service = [{"card": "a"}, {"card": "b"}, {"card": "c"}], failing_once_at("a", after="bc")
    step = ForEach("call", lambda ctx: rows, by("card", service), resume="count", concurrency=3)
    job = sqlite_batch.job("job", step)

    ends(job.run(), "FAILED")
    del rows[0]
    ends(job.run(), "FAILED", "has the same position as an earlier item")


def two_partitions(step):
    return Partitioned(step, lambda ctx, grid_size: {"a": {}, "b": {}})


@pytest.mark.parametrize("moment", ["afterwards", "during the call", "after its look at the keys"])
def test_partitions_cannot_share_a_key(batch, monkeypatch, moment):
    def run_the_other(at):
        if at == moment and not others:
            others.append(threading.Thread(target=Crank(batch).run))
            others[0].start()
            others[0].join(30)

    def reserve(*arguments):
        run_the_other("after its look at the keys")
        real(*arguments)

    others, real, service = [], Naming._reserve, Service(lambda item, ctx: run_the_other("during the call"))
    monkeypatch.setattr(Naming, "_reserve", reserve)
    step = ForEach("call", lambda ctx: [{"id": 1}], by("id", service), resume="count", concurrency=2)
    execution = batch.job("job", two_partitions(step)).launch()
    Crank(batch).run()

    ends(execution, "FAILED", "has the same key as an item of partition")
    assert len(service.calls) == 1


def test_an_item_without_a_finished_call_may_move_to_another_partition(sqlite_batch):
    rows = {"a": [1, 2], "b": [3, 2]}
    service = Service(lambda item, ctx: (ctx.partition_name, item) == ("a", 2) and 1 / 0)
    options = {"resume": "start", "key": int, "writer": service.write}
    step = ForEach("call", lambda ctx: rows[ctx.partition_name], service, **options)
    job = sqlite_batch.job("job", two_partitions(step))

    ends(job.run(), "FAILED")
    rows["a"].remove(2)
    ends(job.run())
    assert sorted(service.written) == [1, 2, 3] and service.keys_are_one_to_one()


@on_sqlite
def test_a_new_plan_changes_no_key(batch, db, stored):
    add_entries(db, range(10, 20))
    service, outcomes = Service(), [None, "FAILED"]
    step = ForEach("call", SqlReader(sa.select(Entry.id)), by("id", service), concurrency=2)
    last = Tasklet("last", lambda ctx: None if outcomes.pop() is None else 1 / 0)
    job = batch.job("job", Flow(Partitioned(step, grid_size=3, allow_start_if_complete=True), last))

    ends(job.run(), "FAILED")
    add_entries(db, range(10))
    ends(job.run())
    assert len(service.calls) == 30 and service.keys_are_one_to_one()


@on_sqlite
def test_groups_and_partitions_keep_the_readers_own_keys(batch, db, stored):
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": n, "note": str(n % 3)} for n in range(12)])
    rows = SqlReader(sa.select(Entry.id.label("number"), Entry.note))
    each, groups = failing_once_at(5), failing_once_at("1")
    shared = Partitioned(ForEach("rows", rows, by("number", each), concurrency=2), by="note", grid_size=2)
    grouped = ForEach(
        "groups", Grouped(rows, by="note"), lambda group, ctx: groups(group[0]["note"], ctx), concurrency=2
    )
    job = batch.job("job", Flow(shared, grouped))

    ends(job.run(), "FAILED", "down")
    ends(job.run(), "FAILED", "down")
    with db.begin() as connection:
        connection.execute(sa.delete(Entry).where(Entry.id == 4))
    ends(job.run())
    assert (len(each.finished), each.repeated, groups.repeated) == (12, [5], ["1"])
    assert each.keys_are_one_to_one() and groups.keys_are_one_to_one()


def test_each_pass_of_a_loop_has_keys_of_its_own(sqlite_batch):
    service = Service()
    step = service.step(2, allow_start_if_complete=True)
    again = Decider("again", lambda ctx: "YES" if len(service.calls) < 4 else "NO")

    ends(sqlite_batch.job("job", Flow(step, again).on(again, {"YES": step, "NO": end()})).run())
    assert len({key for _, key in service.calls}) == 4


def test_the_writer_has_a_key_for_each_result(sqlite_batch):
    keys = []
    service = Service()
    step = service.step(6, writer=lambda results, ctx: keys.append((ctx.idempotency_key, len(results))))

    ends(sqlite_batch.job("job", step).run())
    assert len({key for key, _ in keys + [(key, 1) for _, key in service.calls]}) == 12
    assert {size for _, size in keys} == {1}


@pytest.mark.parametrize("value", [None, object(), ""])
def test_a_key_that_names_nothing_is_refused(sqlite_batch, value):
    ends(sqlite_batch.job("job", Service().step(key=lambda item: value)).run(), "FAILED", "The key of step 'call' gave")


@on_sqlite
@pytest.mark.parametrize("concurrency", [1, 2])
def test_the_apps_session_works_in_the_transaction_and_is_refused_beside_it(database_url, db, stored, concurrency):
    session = scoped_session(sessionmaker(db))

    def save(item, ctx):
        session.add(Entry(id=item))
        session.commit()

    with Celery("test", broker="batch://", set_as_current=False) as app:
        app.conf.batch_database_url = database_url
        with contextlib.closing(Batch(app, sessions=[session])) as batch:
            execution = batch.job("job", Service(save).step(3, concurrency=concurrency)).run()
            ends(execution) if concurrency == 1 else ends(execution, "FAILED", "used a session of sessions=")
            assert stored() == ([1, 2, 3] if concurrency == 1 else [])

            add_entries(db, [9])
            options = {"resume": "count", "concurrency": 2}
            step = ForEach("call", lambda ctx: session.query(Entry).all(), Service(), **options)
            ends(batch.job("attached", step).run(), "FAILED", "objects that belong to a session")
