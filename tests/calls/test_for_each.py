"""No finished call is repeated, and the writer gets each result once, in order."""

import asyncio
import contextvars
import sqlite3
import sys
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, NamedTuple

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from batch_celery import DefinitionError, ForEach, Listener, Rate, Retry, Skip, Wait, current_step
from batch_celery.items import JsonLinesWriter, OrmWriter, SqlReader, TableWriter
from batch_celery.model.json_strings import JsonString
from batch_celery.runtime.chunk.calls import records
from batch_celery.testing.failures import Failures
from tests.calls.service import Service, ends
from tests.steps.ledger import Entry
from tests.support.waiting import wait_until

ALL = list(range(1, 21))
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
both_ways = pytest.mark.parametrize("concurrency", [1, 4])


def rows_left(batch):
    with batch.repository.read() as connection:
        return connection.scalar(sa.text("SELECT count(*) FROM batch_call"))


def test_later_chunks_are_called_while_an_early_call_is_slow_and_results_stay_in_order(sqlite_batch):
    service = Service(lambda item, ctx: item == 1 and service.wait_for(*ALL[1:]))

    counts = ends(sqlite_batch.job("job", service.step(size=3)).run()).counts

    assert (service.written, service.finished[-1], service.repeated) == (ALL, 1, [])
    assert (counts.read, counts.written, rows_left(sqlite_batch)) == (20, 20, 0)


def test_calls_go_on_while_the_writer_works(sqlite_batch):
    is_writing = threading.Event()
    service = Service(lambda item, ctx: item > 4 and is_writing.wait(30))

    def write(results, ctx):
        is_writing.set()
        service.wait_for(5, 6, 7, 8)

    ends(sqlite_batch.job("job", service.step(writer=write, size=4)).run())


@pytest.mark.parametrize("far", [False, True])
def test_a_failed_call_repeats_no_other(batch, stored, far, tmp_path):
    def behave(item, ctx):
        if item == 5 and not service.repeated:
            service.wait_for(6, 7, 8, 9)
            raise OSError("down")

    service = Service(behave)
    options = {"database": f"sqlite:///{tmp_path / 'far.sqlite3'}"} if far else {"writer": TableWriter("entries")}
    job = batch.job("job", service.step(size=4, **options))

    ends(job.run(), "FAILED", "position 5")
    assert (service.written or stored()) == [1, 2, 3, 4]
    totals = ends(job.run()).steps["call"].totals
    assert (service.written or stored(), service.repeated, totals.read, totals.written) == (ALL, [5], 20, 20)
    assert service.keys_are_one_to_one()


@both_ways
@on_sqlite
def test_a_writers_retry_split_and_failure_repeat_no_call(batch, db, stored, concurrency):
    errors = [ValueError("broken"), TimeoutError()]

    def write(results, ctx):
        ctx.connection.execute(sa.insert(Entry), results)
        if errors and any(each["id"] == 10 for each in results):
            raise errors.pop()

    with db.begin() as connection:
        connection.execute(sa.insert(Entry).values(id=2))
    service = Service()
    policies = {"retry": Retry(TimeoutError), "skip": Skip(IntegrityError, limit=1)}
    job = batch.job("job", service.step(writer=write, size=4, concurrency=concurrency, **policies))

    failed = ends(job.run(), "FAILED", "broken")
    assert [(each.phase, each.position) for each in failed.skips()] == [("write", 2)]
    assert ends(job.run()).steps["call"].totals.written == 19
    assert (stored(), service.repeated) == (ALL, [])


@both_ways
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize(
    "statement",
    [
        "DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = 'deadlock_detected'; END $$",
        "SELECT pg_terminate_backend(pg_backend_pid())",
    ],
    ids=["deadlock", "lost connection"],
)
def test_a_writer_that_loses_its_transaction_repeats_no_call(batch, stored, concurrency, statement):
    def write(results, ctx):
        ctx.connection.execute(sa.insert(Entry), results)
        if ctx.attempt == 1 and results[0]["id"] == 5:
            ctx.connection.exec_driver_sql(statement)

    service = Service()
    step = service.step(writer=write, size=4, concurrency=concurrency, transferable=True)

    assert ends(batch.job("job", step).run()).counts.written == 20
    assert (stored(), service.repeated) == (ALL, [])


@pytest.mark.parametrize("limit", ["limit", "total_limit"])
def test_a_skip_limit_repeats_only_the_calls_that_broke_it(sqlite_batch, limit):
    declined = {2, 6}

    def behave(item, ctx):
        if item == 6:
            service.wait_for(7, 8, 9)
            wait_until(lambda: service.written)
        if item in declined:
            raise PermissionError

    service = Service(behave)
    job = sqlite_batch.job("job", service.step(size=4, skip=Skip(PermissionError, **{limit: 1})))

    assert ends(job.run(), "FAILED").error.type == "SkipLimitExceeded"
    declined.clear()
    totals = ends(job.run()).steps["call"].totals
    assert (service.repeated, service.written) == ([6], [1, *ALL[2:]])
    assert (totals.read, totals.written, totals.skipped) == (20, 19, 1)


def test_a_stop_keeps_results_and_skips_that_are_ahead_of_an_unfinished_call(sqlite_batch, tmp_path):
    heard = []

    class Hear(Listener):
        def on_skip(self, ctx, skipped, item, error):
            heard.append((item, error.args))

    def behave(item, ctx):
        if item == 3:
            raise PermissionError("declined")

    def call(item, ctx):
        if item == 1 and not service.repeated and not heard:
            service.wait_for(2, 4, 5, 6)
            sqlite_batch.execution(ctx.execution_id).stop()
            wait_until(lambda: ctx.stopping)
            return None
        return service(item, ctx)

    service, path = Service(behave), tmp_path / "out.jsonl"
    options = {"skip": Skip(PermissionError, limit=1), "listeners": [Hear()], "writer": JsonLinesWriter(path)}
    job = sqlite_batch.job("job", ForEach("call", lambda ctx: ALL, call, resume="count", concurrency=4, **options))

    assert ends(job.run(), "STOPPED").counts.skipped == 1
    totals = ends(job.run()).steps["call"].totals
    assert (service.repeated, heard) == ([], [(3, ("declined",))])
    assert [line.strip('{"id: }') for line in path.read_text().splitlines()] == [str(n) for n in ALL if n != 3]
    assert (totals.read, totals.written, totals.skipped) == (20, 19, 1)


def test_finished_calls_are_committed_while_their_chunk_waits_for_a_slow_one(sqlite_batch):
    service = Service(lambda item, ctx: item == 1 and wait_until(lambda: rows_left(sqlite_batch) == 19))

    ends(sqlite_batch.job("job", service.step(size=1000)).run())


@both_ways
def test_no_write_lock_is_held_during_a_call(sqlite_batch, sqlite_url, concurrency):
    class Writes(Listener):
        def before_step(self, ctx):
            ctx.connection.exec_driver_sql("CREATE TABLE seen (n INTEGER)")

        def before_chunk(self, ctx):
            ctx.connection.exec_driver_sql("INSERT INTO seen VALUES (0)")

    def behave(item, ctx):
        other = sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=20)
        other.execute("BEGIN IMMEDIATE")
        other.close()
        if concurrency == 1:
            ctx.connection.exec_driver_sql("INSERT INTO seen VALUES (1)")

    ends(sqlite_batch.job("job", Service(behave).step(6, concurrency=concurrency, size=3, listeners=[Writes()])).run())


def test_one_call_at_a_time_runs_in_the_transaction(batch, stored):
    errors = {2: TimeoutError(), 3: PermissionError(), 5: OSError("down")}

    def behave(item, ctx):
        ctx.connection.execute(sa.insert(Entry).values(id=item))
        ctx.state["sum"] = ctx.state.get("sum", 0) + item
        assert current_step().idempotency_key == ctx.idempotency_key
        if item in errors:
            raise errors.pop(item)

    service = Service(behave)
    policies = {"retry": Retry(TimeoutError), "skip": Skip(PermissionError, limit=1)}
    job = batch.job("job", service.step(6, concurrency=1, writer=None, **policies))

    assert ends(job.run(), "FAILED", "down").counts.retries == 1
    step = ends(job.run()).steps["call"]
    assert (stored(), step.state, step.totals.written) == ([1, 2, 4, 5, 6], {"sum": 18}, 5)
    assert [item for item, _ in service.calls] == [1, 2, 2, 3, 4, 5, 5, 6]


@pytest.mark.parametrize("concurrency", [1, 3])
@pytest.mark.parametrize("wrapped", [False, True])
def test_async_calls_run_side_by_side_on_a_loop_that_lasts(sqlite_batch, concurrency, wrapped):
    together, loops, written = asyncio.Barrier(concurrency), set(), []

    async def call(item, ctx):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(together.wait(), 30)
        return [item, current_step().idempotency_key == ctx.idempotency_key]

    fn = (lambda item, ctx: call(item, ctx)) if wrapped else call
    options = {"resume": "count", "concurrency": concurrency, "writer": lambda results, ctx: written.extend(results)}
    job = sqlite_batch.job("job", ForEach("call", lambda ctx: range(6), fn, **options))

    ends(job.run())
    ends(job.run(new=True))
    assert (written, len(loops)) == ([[n, True] for n in range(6)] * 2, 1)


def test_a_call_in_a_thread_can_read_and_log(sqlite_batch, caplog):
    variable, seen = contextvars.ContextVar("request"), []

    def call(item, ctx):
        with ctx.read_connection() as connection:
            seen.append((connection.scalar(sa.text("SELECT 1")), ctx.params.day, variable.get(), dict(ctx.job_state)))
        current_step().log.warning("called %s", item)
        return (Decimal("1.10"),) if item else None

    variable.set("r")
    written = []
    step = ForEach(
        "call", lambda ctx: [0, 1], call, resume="count", concurrency=2, writer=lambda r, c: written.extend(r)
    )

    assert ends(sqlite_batch.job("job", step).run({"day": 3})).counts.filtered == 1
    assert (seen, written) == ([(1, 3, "r", {})] * 2, [[Decimal("1.10")]])
    assert {each.batch_step_name for each in caplog.records if "called" in each.message} == {"call"}
    wait_until(lambda: not any(each.name.startswith("batch-call") for each in threading.enumerate()))


class Outcome(Enum):
    PAID = "paid"


class Answer(pydantic.BaseModel, extra="allow"):
    cents: Annotated[int, pydantic.AfterValidator(lambda euros: 100 * euros)] = pydantic.Field(alias="Euros")
    outcome: Outcome = Outcome.PAID


class Line(NamedTuple):
    answers: list


@dataclass(frozen=True, slots=True)
class Receipt:
    id: int
    line: Line
    raw: dict


def receipt(number):
    raw = {"$record": "builtins:dict", "fields": {"$type": "date"}, "body": JsonString("12")}
    return Receipt(number, Line([Answer(Euros=number, more=Outcome.PAID)]), raw)


@both_ways
def test_records_reach_the_writer_as_they_were_returned_even_in_another_process(sqlite_batch, monkeypatch, concurrency):
    service, written, errors = Service(), [], [OSError("down")]

    def write(results, ctx):
        if errors:
            raise errors.pop()
        written.extend(results)

    def call(item, ctx):
        return receipt(service(item, ctx)["id"])

    step = ForEach("call", lambda ctx: ALL[:3], call, resume="count", concurrency=concurrency, writer=write)
    job = sqlite_batch.job("job", step)

    ends(job.run(), "FAILED", "down")
    monkeypatch.setattr(records, "_packed_classes", {})
    with monkeypatch.context() as deploy:
        deploy.setattr(sys.modules[__name__], "Receipt", threading.Thread)
        ends(job.run(), "FAILED", "has no such class")
    ends(job.run())
    assert (written, service.repeated) == ([receipt(n) for n in ALL[:3]], [])
    assert type(written[0].line) is Line and written[0].line.answers[0].model_fields_set == {"cents", "more"}
    assert type(written[0].raw["body"]) is JsonString  # A plain "12" would be parsed for a JSON column.


@both_ways
@on_sqlite
def test_new_orm_objects_are_written_and_loaded_ones_are_refused(batch, stored, concurrency):
    options = {"concurrency": concurrency, "writer": OrmWriter()}
    step = ForEach("call", lambda ctx: ALL[:5], lambda item, ctx: Entry(id=item), resume="count", **options)
    ends(batch.job("new", step).run())
    assert stored() == ALL[:5]

    step = ForEach("call", SqlReader(sa.select(Entry)), lambda entry, ctx: {"entry": entry}, **options)
    ends(batch.job("loaded", step).run(), "FAILED", "Only the call's own item may be returned")


@on_sqlite
def test_a_result_that_the_table_rejects_is_named(batch, db, stored):
    with db.begin() as connection:
        connection.execute(sa.insert(Entry).values(id=6))

    ends(batch.job("job", Service().step(size=9, writer=TableWriter("entries"))).run(), "FAILED", "item at position 6")


class Prepare(Listener):
    def before_step(self, ctx):
        ctx.state["seen"] = []


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda item, ctx: ctx.connection, "used ctx.connection"),
        (lambda item, ctx: current_step().session, "save it in the step's writer"),
        (lambda item, ctx: ctx.state.update(n=1), "changed ctx.state"),
        (lambda item, ctx: ctx.state["seen"].append(1), "changed ctx.state"),
        (lambda item, ctx: ctx.job_state.update(n=1), "changed ctx.job_state"),
        (lambda item, ctx: object(), "Return a dict"),
        (lambda item, ctx: (loop := []).append(loop) or loop, "refers to itself"),
        (lambda item, ctx: (each for each in [item]), "gave a generator"),
        (lambda item, ctx: Wait(5), "only a tasklet may"),
        (lambda item, ctx: sys.exit(), "raised SystemExit"),
    ],
)
def test_what_a_call_in_a_thread_cannot_do_is_refused_and_never_skipped(sqlite_batch, call, text):
    options = {"skip": Skip(Exception, limit=9), "writer": lambda results, ctx: None, "listeners": [Prepare()]}
    step = ForEach("call", lambda ctx: [1], call, resume="count", concurrency=2, **options)

    ends(sqlite_batch.job("job", step).run(), "FAILED", text)


def test_a_reader_that_notes_its_place_in_the_state_is_refused(sqlite_batch):
    def read(ctx):
        for number in range(ctx.state.get("at", 0), 9):
            ctx.state["at"] = number
            yield number

    service = Service()
    ends(sqlite_batch.job("job", ForEach("call", read, service, resume="start")).run(), "FAILED", "in the writer")
    assert service.calls == []


@both_ways
def test_a_retry_starts_from_the_item_as_it_was(sqlite_batch, concurrency):
    amounts = []

    def call(item, ctx):
        item["cents"] += 30
        amounts.append(item["cents"])
        if len(amounts) < 3:
            raise TimeoutError

    options = {"resume": "count", "retry": Retry(TimeoutError), "concurrency": concurrency}
    ends(sqlite_batch.job("job", ForEach("call", lambda ctx: [{"cents": 100}], call, **options)).run())
    assert amounts == [130] * 3


def test_an_injected_failure_repeats_no_call(sqlite_batch, tmp_path):
    service, failures = Service(), Failures(tmp_path)
    job = sqlite_batch.job("job", service.step(writer=None))

    with failures.enforced(), failures.planned("call", 10, None, kill=False):
        ends(job.run(), "FAILED", "at item 10")
    assert (ends(job.run()).steps["call"].totals.written, service.repeated) == (20, [])


def test_a_purge_takes_the_calls_of_an_abandoned_run(sqlite_batch):
    execution = ends(sqlite_batch.job("job", Service(lambda item, ctx: 1 / (item - 9)).step()).run(), "FAILED")
    assert rows_left(sqlite_batch) >= 8

    execution.abandon()
    wait_until(lambda: sqlite_batch.purge(0))
    assert rows_left(sqlite_batch) == 0


def test_a_throttle_waits_for_running_calls_and_progress_counts_only_what_has_committed(sqlite_batch):
    waits, progress = [Wait(0), None, Wait(0), None], []

    def throttle(ctx):
        progress.append((sqlite_batch.execution(ctx.execution_id).steps["call"].progress or 0, len(service.written)))
        return waits.pop() if waits else None

    def call(item, ctx):
        # Otherwise all calls might finish before the first chunk commits, and leave no work to throttle.
        if waits and item > (4 if len(waits) > 1 else 12):
            wait_until(lambda: ctx.stopping)
            return None
        return service(item, ctx)

    service = Service(lambda item, ctx: time.sleep(0.01))
    options = {"resume": "count", "concurrency": 4, "size": 2, "throttle": throttle, "writer": service.write}
    ends(sqlite_batch.job("job", ForEach("call", lambda ctx: ALL, call, **options)).run())

    assert (service.written, service.repeated, waits) == (ALL, [], [])
    assert all(share == written / 20 for share, written in progress)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"fn": lambda item: None}, "must take \\(item, ctx\\)"),
        ({"concurrency": 0}, "concurrency"),
        ({"rate": 20}, "like Rate"),
        ({"key": "id"}, "key of step"),
        ({"processor": str}, "no processor="),
    ],
)
def test_bad_definitions(options, text):
    with pytest.raises(DefinitionError, match=text):
        ForEach("call", lambda ctx: [], **{"fn": Service(), "rate": Rate("r", 1)} | options)
