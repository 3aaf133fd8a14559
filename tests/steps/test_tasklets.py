from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa

from batch_celery import REPEAT, BatchError, Flow, Skip, Tasklet, current_step, tasklet
from tests.flows.scripted import step
from tests.steps.ledger import Entry, add, insert, numbers

each_way = pytest.mark.parametrize("write", [insert, add], ids=["connection", "session"])


@each_way
def test_a_tasklets_writes_commit_with_its_completion_or_not_at_all(batch, stored, write):
    failures = [OSError("disk")]

    @tasklet
    def book(ctx):
        write([1], ctx)
        ctx.session.flush()
        ctx.state["booked"] = ctx.job_state["booked"] = True
        if failures:
            raise failures.pop()

    job = batch.job("job", book)

    failed = job.run()
    assert (failed.status, stored(), failed.steps["book"].state, failed.job_state) == ("FAILED", [], {}, {})
    assert (job.run().job_state, stored()) == ({"booked": True}, [1])


@each_way
def test_repeat_commits_each_call_and_a_restart_goes_on_from_the_last(batch, stored, write):
    bad, keys = {3}, []

    @tasklet
    def count(ctx):
        number = ctx.state["number"] = ctx.state.get("number", 0) + 1
        keys.append(ctx.idempotency_key)
        ctx.job_state["last"] = number
        write([number], ctx)
        if number in bad:
            raise OSError
        return REPEAT if number < 4 else "COMPLETED FOUR"

    job = batch.job("job", count)

    failed = job.run()
    assert (stored(), failed.steps["count"].state, failed.job_state) == ([1, 2], {"number": 2}, {})
    bad.clear()
    done = job.run()
    assert (stored(), done.steps["count"].exit_code, done.job_state) == ([1, 2, 3, 4], "COMPLETED FOUR", {"last": 4})
    assert [keys.index(key) for key in keys] == [0, 1, 2, 2, 4]


def swallow_commit(ctx):
    with suppress(Exception):
        ctx.connection.commit()


ENDINGS = {
    "commit": lambda ctx: ctx.connection.commit(),
    "commit, caught": swallow_commit,
    "rollback": lambda ctx: ctx.connection.rollback(),
    "close": lambda ctx: ctx.connection.close(),
    "COMMIT": lambda ctx: ctx.connection.execute(sa.text("/* done */ commit")),
    "COMMIT by session": lambda ctx: ctx.session.execute(sa.text("COMMIT")),
    "the driver's rollback": lambda ctx: ctx.connection.connection.rollback(),
}


@pytest.mark.parametrize("end_it", ENDINGS.values(), ids=ENDINGS)
def test_code_that_ends_the_transaction_fails_the_step_and_commits_nothing(batch, stored, end_it):
    def write(ids, ctx):
        insert(ids, ctx)
        end_it(ctx)

    steps = [Tasklet("book", lambda ctx: write([1], ctx)), numbers(3, write, skip=Skip(Exception, limit=9))]
    for each in steps:
        execution = batch.job(each.name, each).run()

        assert (execution.status, execution.error.type, stored()) == ("FAILED", "TransactionEnded", [])
        assert f"Step {each.name!r}" in execution.error.message


def test_a_commit_on_the_drivers_own_connection_fails_the_step_afterwards(batch, stored):
    @tasklet
    def book(ctx):
        insert([1], ctx)
        ctx.connection.connection.commit()
        insert([2], ctx)

    assert (batch.job("job", book).run().error.type, stored()) == ("TransactionEnded", [1])


def test_a_session_commit_only_flushes(batch, stored):
    @tasklet
    def book(ctx):
        add([1], ctx)
        ctx.session.commit()
        raise OSError

    assert (batch.job("job", book).run().error.type, stored()) == ("OSError", [])


def test_a_savepoint_of_ones_own_may_fail(batch, stored):
    @tasklet
    def book(ctx):
        insert([1], ctx)
        with suppress(sa.exc.IntegrityError), ctx.connection.begin_nested():
            insert([2, 1], ctx)
        insert([3], ctx)

    assert (batch.job("job", book).run().status, stored()) == ("COMPLETED", [1, 3])


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_ddl_on_mysql_is_refused_inside_the_transaction(batch, stored):
    @tasklet
    def book(ctx):
        insert([1], ctx)
        ctx.connection.execute(sa.text("CREATE TABLE extra (id INT)"))

    assert "transactional=False" in batch.job("job", book).run().error.message
    assert stored() == []


def test_a_tasklet_that_is_not_transactional_commits_as_it_goes(batch, db, stored):
    @tasklet(transactional=False)
    def prepare(ctx):
        ctx.connection.execute(sa.text("CREATE TABLE extra (id INT)"))
        ctx.connection.execute(sa.insert(Entry).values(id=1))
        raise OSError

    assert (batch.job("job", prepare).run().error.type, stored()) == ("OSError", [1])
    assert sa.inspect(db).has_table("extra")


def test_dates_and_decimals_round_trip_through_state(batch):
    values = {
        "day": date(2026, 1, 2),
        "at": datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
        "sum": [Decimal("1.10")],
        "$type": "é",
    }
    seen = []

    def save(ctx):
        ctx.state.update(values)
        ctx.job_state.update(values)

    read = Tasklet("read", lambda ctx: seen.extend([dict(ctx.previous.state), dict(ctx.job_state)]))
    batch.job("job", Flow(Tasklet("save", save), read)).run()

    assert repr(seen) == repr([values, values])


@pytest.mark.parametrize("where", ["state", "job_state"])
def test_state_that_is_not_json_fails_the_step_by_name_and_commits_nothing(batch, stored, where):
    @tasklet
    def book(ctx):
        insert([1], ctx)
        getattr(ctx, where)["seen"] = {1, 2}

    error = batch.job("job", book).run().error

    assert (error.type, stored()) == ("NotStorable", [])
    assert f"ctx.{where}['seen']" in error.message


@pytest.mark.parametrize("result", [42, True, "", "two\nlines"])
def test_a_result_that_is_no_exit_code_fails_the_step(sqlite_batch, result):
    error = sqlite_batch.job("job", step("count", result)).run().error

    assert "'count'" in error.message
    assert repr(result) in error.message


def test_an_exit_fails_the_step_and_not_the_process(sqlite_batch):
    assert sqlite_batch.job("job", step("a", SystemExit)).run().error.type == "SystemExit"


def test_current_step_is_the_context_and_only_inside_a_step(sqlite_batch):
    execution = sqlite_batch.job("job", Tasklet("a", lambda ctx: str(current_step() is ctx))).run()

    assert execution.steps["a"].exit_code == "True"
    with pytest.raises(BatchError, match="outside a step"):
        current_step()


def test_idempotency_keys_differ_between_steps_instances_and_passes_of_a_loop(sqlite_batch):
    keys = []

    def note(ctx):
        keys.append(ctx.idempotency_key)
        return "AGAIN" if len(keys) == 1 else None

    a = Tasklet("a", note)
    job = sqlite_batch.job("job", Flow(a).on(a, {"AGAIN": a, "COMPLETED": Tasklet("b", note)}))
    job.run({"day": 1})
    job.run({"day": 2})

    assert len(keys) == len(set(keys)) == 5
