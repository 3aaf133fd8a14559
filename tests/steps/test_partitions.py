import pytest

from batch_celery import Chunk, Flow, Listener, Partitioned, Skip, Tasklet, fail
from tests.flows.scripted import ran, step
from tests.steps.ledger import insert, numbers


def tens(ctx, grid_size):
    return {f"p{n}": {"first": 10 * n} for n in range(grid_size)}


def load(bad, error=ValueError, **options):
    def write(ids, ctx):
        insert(ids, ctx)
        if bad & set(ids):
            raise error

    def read(ctx):
        return range(ctx.partition.first, ctx.partition.first + 10)

    return Chunk("load", read, write, size=5, resume="count", **options)


def test_a_restart_runs_only_the_unfinished_partitions_of_the_stored_plan(batch, stored):
    bad, plans = {17}, []
    job = batch.job("job", Partitioned(load(bad), lambda ctx, size: plans.append(size) or tens(ctx, size), grid_size=3))

    failed = job.run()
    assert (failed.error.step, failed.error.partition) == ("load", "p1")
    assert [each.status for each in failed.steps["load"].partitions] == ["COMPLETED", "FAILED", "COMPLETED"]
    bad.clear()
    done = job.run().steps["load"]

    assert (plans, done.counts.read, done.totals.read, stored()) == ([3], 5, 30, list(range(30)))
    assert [each.execution_id == failed.id for each in done.partitions] == [True, False, True]


def test_limit_is_for_each_partition(batch, stored):
    job = batch.job("job", Partitioned(load({1, 11, 21}, skip=Skip(ValueError, limit=1)), tens, grid_size=3))

    assert (job.run().counts.skipped, len(stored())) == (3, 27)


def test_total_limit_is_for_all_partitions_and_executions(batch, stored):
    job = batch.job("job", Partitioned(load({1, 11, 21}, skip=Skip(ValueError, total_limit=2)), tens, grid_size=3))

    for execution in (job.run(), job.run()):
        assert "its total_limit is 2" in execution.error.message
        assert (len(list(execution.skips())), len(stored())) == (2, 18)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_skip_in_a_partition_that_completed_earlier_still_steers_the_flow(batch, stored):
    fatal = {25}
    skip = Skip(ValueError, limit=1, exit_code="COMPLETED WITH SKIPS")
    work = Partitioned(load({1}, skip=skip, processor=lambda n: n + 0 // (n not in fatal)), tens, grid_size=3)
    job = batch.job("job", Flow(work).on(work, {"COMPLETED WITH SKIPS": step("report"), "*": fail()}))

    assert job.run().steps["load"].exit_code == "FAILED"
    fatal.clear()
    assert ran(job.run()) == "COMPLETED: load report"


BAD_PLANS = {
    "division by zero": lambda ctx, size: 1 / 0,
    "must return {name: {key: value}}": lambda ctx, size: [1, 2],
    "partition 'b'['rows'] is not JSON": lambda ctx, size: {"a": {}, "b": {"rows": object()}},
    "A partition name of step 'work'": lambda ctx, size: {1: {}},
}


@pytest.mark.parametrize("problem", BAD_PLANS)
def test_a_plan_that_fails_leaves_nothing_and_is_made_again(sqlite_batch, problem):
    partitioners = [tens, BAD_PLANS[problem]]
    job = sqlite_batch.job("job", Partitioned(step("work"), lambda *given: partitioners.pop()(*given), grid_size=2))

    failed = job.run()

    assert problem in failed.error.message
    assert failed.steps["work"].partitions == []
    assert job.run().steps["work"].partition_statuses == {"COMPLETED": 2}


def test_an_empty_plan_completes(batch):
    assert ran(batch.job("job", Flow(Partitioned(step("work"), lambda *_: {}), step("z"))).run()) == "COMPLETED: work z"


def test_a_reader_that_cannot_split_asks_for_a_partitioner(sqlite_batch):
    assert "needs a partitioner" in sqlite_batch.job("job", Partitioned(numbers(3))).run().error.message


def test_aggregate_sees_every_partition_once_all_have_completed(batch):
    bad = {"p1"}

    def work(ctx):
        ctx.state["sum"] = ctx.partition.first // (ctx.partition_name not in bad)

    def add_up(ctx, partitions):
        ctx.job_state["sum"] = sum(each.state["sum"] for each in partitions)
        return "COMPLETED SUMS"

    job = batch.job("job", Partitioned(Tasklet("work", work), tens, grid_size=3, aggregate=add_up))

    assert job.run().job_state == {}
    bad.clear()
    done = job.run()
    assert (done.job_state, done.steps["work"].exit_code) == ({"sum": 30}, "COMPLETED SUMS")


def test_the_inner_steps_listeners_hear_each_partition_and_the_outer_ones_the_whole(sqlite_batch):
    class Hears(Listener):
        def __init__(self):
            self.heard = []

        def after_step(self, ctx, outcome):
            self.heard.append(ctx.partition_name)

    inner, outer = Hears(), Hears()

    sqlite_batch.job("job", Partitioned(step("work", listeners=[inner]), tens, grid_size=2, listeners=[outer])).run()

    assert (inner.heard, outer.heard) == (["p0", "p1"], [None])
