"""The window of messages, and the order in which a node takes units. No worker runs here."""

import contextlib
from collections import deque

import pytest
import sqlalchemy as sa

from batch_celery import Partitioned, Tasklet, Wait
from batch_celery.dispatch.worker.search import Search
from batch_celery.engine import claims
from batch_celery.engine.claims import Owner
from batch_celery.engine.offers import ClaimFilter, list_steps
from batch_celery.engine.sweeping import Sweep
from batch_celery.runtime.execute import run_unit
from batch_celery.runtime.worker_context import WorkerContext
from tests.limits.app import make, plan


def by_hand(batch):
    worker = WorkerContext(batch.repository, batch.jobs, Owner("by-hand", "by-hand", None))
    return lambda offer: run_unit(worker, offer.id, offer.attempt)


def test_each_partition_that_ends_sends_one_message_whatever_its_outcome(database_url, unqueued):
    def part(ctx):
        if ctx.partition_name == "3":
            raise ValueError("broken")

    with contextlib.closing(make({"batch_database_url": database_url, "broker_url": "memory://"})) as batch:
        job, run = batch.job("job", Partitioned(Tasklet("part", part), plan)), by_hand(batch)
        queue, lengths, names, statements = deque(), [], [], []
        batch.repository.publish = queue.extend
        execution = job.launch({"n": 30})
        run(queue.popleft())
        sa.event.listen(batch.repository.main.engine, "before_cursor_execute", lambda *_: statements.append(len(names)))
        while queue:
            lengths.append(len(queue))
            names.append(queue[0].partition_name)
            run(queue.popleft())

        assert names == [str(number) for number in range(30)]
        assert lengths == [8] * 23 + [7, 6, 5, 4, 3, 2, 1]
        assert execution.status == "FAILED"
        if database_url.startswith("postgresql"):
            assert statements.count(10) == 2


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_the_window_keeps_its_width_if_the_partition_that_was_next_is_claimed_meanwhile(database_url):
    step = Partitioned(Tasklet("part", lambda ctx: ctx.connection.exec_driver_sql("SELECT 1").close()), plan)

    def claim_it_first(connection, cursor, statement, *_):
        if statement.startswith("UPDATE batch_unit SET pacing") and unclaimed:
            claims.claim(batch.repository, unclaimed.pop(), 0, Owner("rival", "rival", None))

    with contextlib.closing(make({"batch_database_url": database_url, "broker_url": "memory://"})) as batch:
        queue, run = deque(), by_hand(batch)
        batch.repository.publish = queue.extend
        batch.job("job", step).launch({"n": 12})
        run(queue.popleft())
        unclaimed = [queue[-1].id + 1]
        sa.event.listen(batch.repository.main.engine, "before_cursor_execute", claim_it_first)

        run(queue.popleft())

        assert [offer.partition_name for offer in queue] == ["1", "2", "3", "4", "5", "6", "7", "9"]


def test_a_sweep_wakes_a_step_and_sends_its_message_so_that_it_queues_with_the_others(database_url):
    with contextlib.closing(make({"batch_database_url": database_url, "broker_url": "memory://"})) as batch:
        queue, run = deque(), by_hand(batch)
        batch.repository.publish = queue.extend
        execution = batch.job("job", Tasklet("nap", lambda ctx: Wait(0) if ctx.attempt == 1 else None)).launch()
        run(queue.popleft())
        assert not queue

        Sweep(batch.repository, lambda: 0.0).run()

        run(queue.popleft())
        assert execution.status == "COMPLETED"


@pytest.mark.parametrize("scoped", [False, True])
def test_a_node_goes_round_the_plans_and_the_other_steps_after_all_that_is_more_urgent(batch, scoped):
    step = Tasklet("step", lambda ctx: None)
    large, small = batch.job("large", Partitioned(step, plan)), batch.job("small", step)
    urgent = batch.job("urgent", Tasklet("step", step.fn, priority=1))
    first, second = (large.launch({"n": 5}, new=True) for _ in range(2))
    steps = list_steps({name: job.unit_keys() for name, job in batch.jobs.items()})
    node = ClaimFilter("by-hand", tuple(batch.jobs), steps, (), takes_default=True)
    search, run = Search(batch.repository), by_hand(batch)
    for offer in search.take(node, 3, listening=True):
        run(offer)

    def turns(count):
        taken = []
        for _ in range(count):
            search.start_over()
            [offer] = search.take(node, 1, listening=True)
            taken.append(offer.execution_id)
            run(offer)
        return taken

    if scoped:
        node = ClaimFilter("by-hand", tuple(batch.jobs), steps, (), takes_default=True, root_id=second.id)
        assert turns(3) == [second.id] * 3
    else:
        assert turns(3) == [first.id, second.id, first.id]
        other, rush = small.launch(), urgent.launch()
        assert turns(5) == [rush.id, second.id, other.id, first.id, second.id]
