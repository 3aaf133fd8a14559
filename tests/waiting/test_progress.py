"""Progress and time left. The clock is the test's: each item takes a minute."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Partitioned, Tasklet, Wait
from batch_celery.items import CsvReader, SqlReader, row_count
from batch_celery.repository.schema import Phase, units
from batch_celery.runtime.chunk import progress
from tests.cli.conftest import cli  # noqa: F401
from tests.waiting.crank import Crank

numbers = sa.Table("numbers", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))


class Watch:
    """A writer that notes the step's progress and minutes left before each chunk, and fails when it is told to."""

    def __init__(self, batch, monkeypatch):
        self.batch, self.now, self.seen, self.written, self.fail_at = batch, 0.0, [], 0, None
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: self.now))

    def __call__(self, items, ctx):
        if self.written == self.fail_at:
            self.fail_at, self.now = None, self.now + 86_400
            raise OSError
        self.seen.append(state_of(self.batch.execution(ctx.execution_id)))
        self.now, self.written = self.now + 60 * len(items), self.written + len(items)


def state_of(execution):
    step = execution.steps["load"]
    return step.progress and round(step.progress, 2), step.time_left and round(step.time_left.total_seconds() / 60)


@pytest.fixture
def watch(sqlite_batch, monkeypatch):
    return Watch(sqlite_batch, monkeypatch)


def fill(db, rows):
    numbers.create(db)
    with db.begin() as connection:
        connection.execute(numbers.insert(), [{"id": n * n + 1} for n in range(rows)])


@pytest.mark.parametrize("source", ["list", "view", "file", "total", "what is left"])
def test_time_left_leaves_out_the_time_before_a_restart(sqlite_batch, watch, tmp_path, source):
    (tmp_path / "in.csv").write_text("n\n" + "1234567890\n" * 100)
    options = {
        "list": {"reader": lambda ctx: range(100), "resume": "count"},
        "view": {"reader": lambda ctx: dict.fromkeys(range(100)).keys(), "resume": "count"},
        "file": {"reader": CsvReader(tmp_path / "in.csv")},
        "total": {"reader": lambda ctx: iter(range(100)), "resume": "count", "total": lambda ctx: 100 - watch.written},
        "what is left": {"reader": lambda ctx: range(watch.written, 100), "resume": "start"},
    }[source]
    job, watch.fail_at = sqlite_batch.job("load", Chunk("load", writer=watch, size=20, **options)), 40

    assert state_of(job.run()) == (0.4, None)
    assert state_of(job.run()) == (1.0, None)
    assert watch.seen == [(None, None), (0.2, 80), (0.4, None), (0.6, 40), (0.8, 20)]


def test_one_wait_adds_only_its_rest_and_waits_that_recur_count_in_the_pace(sqlite_batch, watch):
    crank, waits = Crank(sqlite_batch), [3600, 3600, None, 1200, None, 1200, None, 1200]

    def throttle(ctx):
        return (seconds := waits.pop(0)) and Wait(seconds)

    step = Chunk("load", lambda ctx: range(100), watch, size=20, resume="count", throttle=throttle)
    execution = sqlite_batch.job("load", step).launch()
    crank.run(), crank.wake(), crank.wake()
    assert state_of(execution) == (0.2, 80 + 20)
    crank.wake()
    assert state_of(execution) == (0.4, (20 + 20 + 20) * 3 / 2 + 20)


def test_a_quick_step_counts_no_rows_and_a_long_one_counts_them_in_slices(batch, db, monkeypatch):
    fill(db, 100)
    watch, statements = Watch(batch, monkeypatch), []
    job = batch.job("load", Chunk("load", SqlReader(sa.select(numbers), page_size=4), watch, size=25))
    sa.event.listen(batch.repository.main.engine, "before_cursor_execute", lambda *given: statements.append(given[2]))

    monkeypatch.setattr(row_count, "COUNT_AFTER", 3600)
    assert job.run({"run": 1}).status == "COMPLETED"
    assert not [each for each in statements if "count(" in each and "numbers" in each]
    assert watch.seen == [(None, None)] * 4

    monkeypatch.setattr(row_count, "COUNT_AFTER", 0)
    monkeypatch.setattr(row_count, "_QUICK_SLICE", 3600)
    watch.fail_at = 150
    job.run({"run": 2}), job.run({"run": 2})
    assert watch.seen[4:] == [(None, None), (0.25, 75), (0.5, None), (0.75, 25)]
    assert len([each for each in statements if "count(" in each and "numbers" in each]) == 1


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_table_that_fits_one_page_needs_no_count(batch, db, monkeypatch):
    fill(db, 10)
    watch = Watch(batch, monkeypatch)
    batch.job("load", Chunk("load", SqlReader(sa.select(numbers)), watch, size=4)).run()
    assert watch.seen == [(None, None), (0.4, 6), (0.8, 2)]


def test_partitions_that_have_not_begun_are_expected_to_take_as_long_as_the_others(sqlite_batch, watch):
    step = Chunk("load", lambda ctx: range(10), watch, size=5, resume="count")
    sqlite_batch.job("load", Partitioned(step, lambda ctx, _: {name: {} for name in "abcd"})).run()
    assert watch.seen[1::2] == [(0.12, 35), (0.38, 25), (0.62, 15), (0.88, 5)]


@pytest.mark.parametrize("is_partitioned", [False, True])
def test_a_step_that_hangs_has_no_time_left(sqlite_batch, watch, is_partitioned):
    seen = []

    def write(items, ctx):
        for minutes in (9, 11) if watch.written else ():
            with sqlite_batch.repository.main.transaction() as connection:
                last_commit = datetime.now(UTC) - timedelta(minutes=minutes)
                connection.execute(units.update().filter_by(phase=Phase.RUNNING).values(offer_at=last_commit))
            seen.append(state_of(sqlite_batch.execution(ctx.execution_id)))
        watch(items, ctx)

    step = Chunk("load", lambda ctx: range(10), write, size=5, resume="count")
    sqlite_batch.job("load", Partitioned(step, lambda ctx, _: {"a": {}}) if is_partitioned else step).run()
    assert seen == [(0.5, 5), (0.5, None)]


def test_short_partitions_go_by_how_often_one_ends_and_an_outage_does_not_count(sqlite_batch):
    seen = []

    def work(ctx):
        if ctx.partition_name == "3":
            with sqlite_batch.repository.main.transaction() as connection:
                for name, minutes_ago in {"0": 500, "1": 2, "2": 1}.items():
                    start = datetime(2020, 1, 1, tzinfo=UTC) - timedelta(minutes=minutes_ago)
                    period = {"started_at": start, "ended_at": start + timedelta(minutes=1)}
                    connection.execute(units.update().filter_by(partition_name=name).values(period))
            seen.append(state_of(sqlite_batch.execution(ctx.execution_id)))

    sqlite_batch.job("load", Partitioned(Tasklet("load", work), lambda ctx, _: {str(n): {} for n in range(10)})).run()
    assert seen == [(0.3, 7)]


def test_show_gives_the_share_the_time_left_and_the_wait(sqlite_batch, watch, cli):  # noqa: F811
    def throttle(ctx):
        return Wait(600, reason="the shop is busy") if watch.written else None

    step = Chunk("load", lambda ctx: range(100), watch, size=25, resume="count", throttle=throttle)
    execution = sqlite_batch.job("load", step).launch()
    Crank(sqlite_batch).run()

    shown = cli("show", execution.id).out
    assert "STARTED 25%" in shown and "Step 'load' has about 1:2" in shown and "the shop is busy" in shown
    assert cli("show", execution.id, "--json").json["steps"][0]["seconds_left"] == pytest.approx(4500 + 600, abs=60)


def test_a_total_must_be_a_number(sqlite_batch, watch):
    step = Chunk("load", lambda ctx: iter([1]), watch, resume="count", total=lambda ctx: [1])
    assert "must be a number of items or None, but is [1]" in sqlite_batch.job("load", step).run().error.message
