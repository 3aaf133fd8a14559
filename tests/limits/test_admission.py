"""Which executions a limit lets start. No worker runs here, so a test ends an execution by stopping it."""

import random
import threading
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import sqlalchemy as sa

from batch_celery import (
    DefinitionError,
    InvalidParameters,
    JobStep,
    Limit,
    Partitioned,
    Split,
    Tasklet,
    Wait,
)
from batch_celery.engine import admission, definitions
from batch_celery.engine.sweeping import Sweep
from batch_celery.pipelines import External, Pipeline
from tests.conftest import open_batch
from tests.pipelines.night import Night
from tests.support.waiting import wait_until
from tests.waiting.crank import Crank

STEP = Tasklet("step", lambda ctx: None)


@dataclass
class Import:
    customer: str
    number: int = 0


def admitted(batch):
    with batch.repository.read() as connection:
        return set(connection.scalars(sa.text("SELECT execution_id FROM batch_unit WHERE phase = 'ready'")))


def ids(*executions):
    return {execution.id for execution in executions}


def sweep(batch):
    Sweep(batch.repository, lambda: 0.0).run()


def test_one_for_each_customer_and_two_in_all(batch):
    job = batch.job("import", STEP, params=Import, limits=[Limit(1, per="customer"), Limit(2)])
    a1, a2, a3, b1, c1 = (job.launch({"customer": each, "number": n}) for n, each in enumerate("aaabc"))

    assert admitted(batch) == ids(a1, b1)
    assert a3.status == "STARTING"
    assert a3.waiting_for[0] == (
        f"Job 'import' is waiting for Limit(1, per='customer') with customer=a, which is taken by execution {a1.id}. "
        "1 earlier launch waits for it too."
    )
    assert c1.waiting_for[0].startswith(f"Job 'import' is waiting for Limit(2), which is taken by executions {a1.id}, ")

    assert a2.stop().status == "STOPPED"
    assert admitted(batch) == ids(a1, b1)
    a1.stop()
    assert admitted(batch) == ids(a3, b1)
    again = a1.restart()
    a3.stop()
    assert admitted(batch) == ids(b1, c1)
    b1.stop()
    assert admitted(batch) == ids(c1, again)


def test_the_earliest_launches_that_fit_are_the_ones_that_run(sqlite_batch):
    batch, chance = sqlite_batch, random.Random(0)
    shared, customer = Limit(3, name="db"), Limit(1, per="customer", name="customer")
    jobs = [
        batch.job("one", STEP, limits=[shared, customer]),
        batch.job("two", Split(STEP, Tasklet("other", STEP.fn)), limits=[shared, Limit(2, per="region")]),
        batch.job("three", STEP, limits=[customer, Limit(2)]),
    ]
    needs, running = {}, set()
    for number in range(120):
        if needs and chance.random() < 0.4:
            ended = chance.choice(sorted(running if chance.random() < 0.7 else needs))
            batch.execution(ended).stop()
            del needs[ended]
            running.discard(ended)
        else:
            job, params = chance.choice(jobs), {"customer": chance.randrange(4), "region": chance.randrange(2)}
            needs[job.launch(params | {"number": number}).id] = {
                limit.scope(job.name, params): limit.size for limit in job.limits
            }
        kept = Counter()
        for execution_id, own in needs.items():
            used = kept + Counter(scope for each in running for scope in needs[each])
            if all(used[scope] < size for scope, size in own.items()):
                running.add(execution_id)
            kept.update(reserved(batch, execution_id, own))
        assert admitted(batch) == running


def reserved(batch, execution_id, scopes):
    query = sa.text("SELECT scope FROM batch_permit WHERE execution_id = :id AND state = 'reserved'")
    with batch.repository.read() as connection:
        return set(connection.scalars(query, {"id": execution_id})) & set(scopes)


def two_limits(batch):
    a, b = Limit(1, name="a"), Limit(1, name="b")
    return batch.job("a", STEP, limits=[a]), batch.job("b", STEP, limits=[b]), batch.job("ab", STEP, limits=[a, b])


def test_later_launches_cannot_keep_two_limits_full_by_turns(batch):
    a, b, both = two_limits(batch)
    a1, b1, waiting, a2, b2, a3 = (job.launch(new=True) for job in (a, b, both, a, b, a))

    a1.stop()
    assert admitted(batch) == ids(b1, a2)
    b1.stop()
    assert admitted(batch) == ids(a2)
    assert f"which is reserved for execution {waiting.id}." in b2.waiting_for[0]
    a2.stop()
    assert admitted(batch) == ids(waiting)
    waiting.stop()
    assert admitted(batch) == ids(b2, a3)


def test_a_stop_gives_a_reserved_permit_back(sqlite_batch):
    a, b, both = two_limits(sqlite_batch)
    b1, waiting, a1, b2 = (job.launch(new=True) for job in (b, both, a, b))
    b1.stop()
    assert admitted(sqlite_batch) == ids(a1)
    waiting.stop()
    assert admitted(sqlite_batch) == ids(a1, b2)


@pytest.mark.parametrize("parent_comes_first", [False, True])
def test_no_permit_is_reserved_behind_a_parent_whose_child_needs_it(sqlite_batch, parent_comes_first):
    batch, c = sqlite_batch, Limit(1, name="c")
    a, b, both = two_limits(batch)
    parent = batch.job("parent", JobStep("child", b), limits=[*a.limits, c])
    if parent_comes_first:
        # The parent gets the permit after the reservation was made, and another waits between the two.
        on_c, on_b = batch.job("c", STEP, limits=[c]).launch(), b.launch(new=True)
        runs = [job.launch(new=True) for job in (parent, parent, both, a)]
        for each in (on_b, on_c, runs.pop()):
            each.stop()
    else:
        on_b, *runs = (job.launch(new=True) for job in (b, both, parent))
        on_b.stop()

    Crank(batch).run()

    assert {run.status for run in runs} == {"COMPLETED"}


def test_an_ending_costs_the_same_however_many_are_held(sqlite_batch):
    batch = sqlite_batch
    job = batch.job("import", STEP, params=Import, limits=[Limit(1, per="customer"), Limit(2)])
    steps = []

    def count(connection, *_):
        connection.connection.dbapi_connection.set_progress_handler(lambda: steps.append(1), 10)

    def cost_after(held):
        with batch.repository.main.transaction() as connection:
            for number in range(held):
                # Half of them wait for one customer, and the others each for a customer of their own.
                job.launch({"customer": f"c{number % 2 * (held + number)}"}, connection=connection, new=True)
        sweep(batch)
        steps.clear()
        for _ in range(4):
            batch.execution(min(admitted(batch))).stop()
        sweep(batch)
        return len(steps)

    sa.event.listen(batch.repository.main.engine, "before_cursor_execute", count)
    few, many = cost_after(20), cost_after(200)

    assert many < 1.3 * few, (few, many)


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_a_callers_long_transaction_holds_up_nobody_and_its_snapshot_decides_nothing(batch, db):
    job = batch.job("job", STEP, limits=[Limit(1)])
    job.launch({"n": 0}).stop()
    with db.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.execute(sa.text("SELECT count(*) FROM batch_permit")).all()
        first, second = job.launch({"n": 1}), job.launch({"n": 2})
        late = job.launch({"n": 3}, connection=connection)
        first.stop()
        assert admitted(batch) == ids(second)
        connection.commit()
    sweep(batch)
    assert admitted(batch) == ids(second)
    second.stop()
    assert admitted(batch) == ids(late)


def test_a_sweep_admits_if_the_process_that_ended_a_job_died_first(batch, monkeypatch):
    job = batch.job("job", STEP, limits=[Limit(1)])
    first, second = job.launch({"n": 1}), job.launch({"n": 2})
    with monkeypatch.context() as patch:
        patch.setattr(admission, "run", lambda repository: None)
        first.stop()
    assert admitted(batch) == set()

    sweep(batch)

    assert admitted(batch) == ids(second)


def test_a_backlog_of_requests_is_answered_in_parts_and_in_order(sqlite_batch, monkeypatch):
    job = sqlite_batch.job("job", STEP, limits=[Limit(1, per="customer"), Limit(3)])
    with sqlite_batch.repository.main.transaction() as connection:
        runs = [job.launch({"customer": each}, connection=connection, new=True) for each in "aaabbcd"]
    monkeypatch.setattr(admission, "_BATCH", 2)

    sweep(sqlite_batch)

    assert admitted(sqlite_batch) == ids(runs[0], runs[3], runs[5])


def test_a_launch_by_name_is_limited_and_a_deploy_changes_the_size_for_what_waits(sqlite_batch, sqlite_url):
    def deploy(size):
        def register(tx):
            definitions.register(tx, {"import": job.graph})
            admission.reconsider(tx)

        with open_batch(sqlite_url) as worker:
            job = worker.job("import", STEP, limits=[Limit(size, per="customer")])
            worker.repository.transact(register)

    deploy(1)
    # A command line has only text.
    runs = [sqlite_batch.launch("import", {"customer": each}, new=True) for each in (7, "7", 7, "7", 7)]
    assert admitted(sqlite_batch) == ids(runs[0])
    deploy(3)
    assert admitted(sqlite_batch) == ids(*runs[:3])
    deploy(2)
    runs[0].stop()
    assert admitted(sqlite_batch) == ids(*runs[1:3])
    runs[1].stop()
    assert admitted(sqlite_batch) == ids(*runs[2:4])


def test_job_run_waits_for_its_turn_and_so_do_children_and_members(sqlite_batch):
    batch = sqlite_batch
    child = batch.job("child", STEP, limits=[Limit(1)])
    parent = batch.job("parent", JobStep("launch", child), limits=[Limit(1)])
    night = Pipeline(batch, "night", [parent], limits=[Limit(1)])
    holder = child.launch({"day": 0})
    threads = [threading.Thread(target=night.run, args=({"day": day},)) for day in (1, 2)]

    def waiting(text):
        return [run for run in batch.executions("night") if any(text in each for each in run.waiting_for)]

    try:
        threads[0].start()
        wait_until(lambda: waiting("Job 'child' is waiting for Limit(1)"), what="the child to be held")
        threads[1].start()
        wait_until(lambda: waiting("Job 'night' is waiting for Limit(1)"), what="the second night to be held")
    finally:
        holder.stop()
        for thread in threads:
            thread.join(60)

    second, first = batch.executions("night")
    assert (first.status, second.status) == ("COMPLETED", "COMPLETED")
    assert first.ended_at <= second.started_at


def test_a_limited_pipeline_that_waits_for_its_previous_run_does_not_wait_for_a_held_one(sqlite_batch):
    night = Night(sqlite_batch)
    pipeline = night.pipeline("P", night.job("A"), after=External("P"), limits=[Limit(1)])
    runs = [pipeline.launch({"day": day}) for day in range(3)]

    for index, run in enumerate(runs):
        night.settle()
        assert [each.status for each in runs[index:]] == ["STARTED", "STARTING", "STARTING"][: 3 - index]
        night.end(run, "A")
        assert run.status == "COMPLETED"


def test_a_held_restart_of_a_pipeline_stays_held_when_a_member_ends(sqlite_batch):
    night = Night(sqlite_batch)
    pipeline = night.pipeline("P", night.job("A"), limits=[Limit(1)])
    failed = night.launch(pipeline, {"day": 1})
    night.end(failed, "A", "FAILURE")
    holder, again = night.launch(pipeline, {"day": 2}), failed.restart()

    night.work(sqlite_batch.execution(failed.member("A").execution_id).restart().id)
    night.settle()

    assert (again.status, again.started_at) == ("STARTING", None)
    night.end(holder, "A")
    assert (again.status, night.ran) == ("COMPLETED", ["A"] * 3)


def test_a_job_run_that_dies_leaves_no_permit_whether_it_ran_or_was_held(sqlite_batch):
    sqlite_batch.app.conf.batch_heartbeat_interval = 0.1
    job = sqlite_batch.job("job", STEP, limits=[Limit(1)])
    # Launched for a node that is not registered, which is what a killed process comes to.
    dead = [sqlite_batch.launcher.launch(replace(job.request({"n": n}, new=False), runner="gone")) for n in (1, 2)]

    assert job.run({"n": 3}).status == "COMPLETED"
    assert [sqlite_batch.execution(each).error.type for each in dead] == ["OwnerLost"] * 2


def test_a_partition_that_steps_aside_keeps_its_place_under_max_parallel(sqlite_batch):
    calls = []

    def part(ctx):
        calls.append(ctx.partition_name)
        return Wait(0.05) if calls.count(ctx.partition_name) == 1 else None

    step = Partitioned(Tasklet("part", part), lambda ctx, _: {name: {} for name in "abcde"}, max_parallel=2)

    assert sqlite_batch.job("job", step).run().status == "COMPLETED"
    assert Counter(calls) == dict.fromkeys("abcde", 2)
    assert max(list(Counter(calls[:end]).values()).count(1) for end in range(len(calls))) == 2


def test_a_job_without_a_model_refuses_a_launch_that_lacks_the_parameter(sqlite_batch):
    job = sqlite_batch.job("job", STEP, limits=[Limit(1, per="custmer")])

    with pytest.raises(InvalidParameters, match=r"no parameter 'custmer'. Did you mean 'customer'"):
        job.launch({"customer": 1})


def named(batch, name, limit, flow=STEP):
    return batch.job(name, flow, limits=[Limit(1, name=limit)])


def crossed(batch):
    named(batch, "outer1", "a", JobStep("launch", named(batch, "inner1", "b")))
    named(batch, "outer2", "b", JobStep("launch", named(batch, "inner2", "a")))


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda batch: Limit(0), "whole number from 1, but is 0"),
        (lambda batch: Limit(None), "whole number from 1, but is None"),
        (lambda batch: Limit(20, per=1), "use Rate"),
        (lambda batch: batch.job("job", STEP, limits=3), r"a list such as \[Limit\(3\)\]"),
        (lambda batch: batch.job("job", STEP, limits=[Limit(1), Limit(2)]), "Keep one"),
        (lambda batch: batch.job("job", STEP, params=Import, limits=[Limit(1, per="custmer")]), "mean 'customer'"),
        (
            lambda batch: (named(batch, "one", "db"), batch.job("two", STEP, limits=[Limit(2, name="db")])),
            r"Job 'two' has Limit\(2, name='db'\), but job 'one' has Limit\(1, name='db'\)",
        ),
        (
            lambda batch: named(batch, "outer", "db", JobStep("launch", named(batch, "inner", "db"))),
            "'outer' holds the limit 'db' while it waits for 'inner', which needs 'db'",
        ),
        (
            lambda batch: Pipeline(
                batch,
                "night",
                [batch.job("middle", JobStep("launch", named(batch, "inner", "db")))],
                limits=[Limit(1, name="db")],
            ),
            "'night' holds the limit 'db' while it waits for 'inner'",
        ),
        (crossed, "'outer1' holds the limit 'a' while it waits for 'inner1', which needs 'b'"),
        (
            lambda batch: Pipeline(batch, "outer", [Pipeline(batch, "in", [batch.job("j", STEP)], limits=[Limit(1)])]),
            "a nested pipeline has no execution of its own",
        ),
        (lambda batch: Partitioned(STEP, lambda ctx, _: {}, max_parallel=0), "max_parallel of step 'step'"),
    ],
)
def test_what_cannot_work_is_refused_at_definition(sqlite_batch, define, message):
    with pytest.raises(DefinitionError, match=message):
        define(sqlite_batch)
