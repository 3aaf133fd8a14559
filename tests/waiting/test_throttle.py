"""`throttle=` on chunk steps. The reader and the writer are closed for each wait."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, DefinitionError, Partitioned, Skip, Wait, current_step
from batch_celery.items import CsvReader, CsvWriter, MultiWriter, Reader, SqlReader, TableWriter, Writer
from tests.waiting.crank import Crank
from tests.waiting.test_wait import Calls


def before_every_chunk(ctx):
    ctx.state["asked"] = ctx.state.get("asked", 0) + 1
    return Wait(0) if ctx.state["asked"] % 2 else None


def test_a_throttled_step_says_why_it_waits_and_opens_nothing_until_it_may_go_on(sqlite_batch):
    crank, calls, lagging, opened, written = Crank(sqlite_batch), Calls(), [True], [], []

    def read(ctx):
        opened.append(1)
        return range(9)

    def write(items, ctx):
        written.extend(items)
        lagging[0] = len(written) == 4

    step = Chunk(
        "copy",
        read,
        write,
        size=2,
        resume="count",
        listeners=[calls],
        throttle=lambda ctx: Wait(600, reason="the replica lags") if lagging[0] else None,
    )
    execution = sqlite_batch.job("copy", step).launch()
    crank.run(), crank.wake()
    assert (opened, written) == ([], []) and execution.waiting_for[0].endswith("the replica lags.")

    for expected in (4, 9):
        lagging[0] = False
        crank.wake()
        assert written == list(range(expected))
    assert (execution.status, calls.seen, len(opened)) == ("COMPLETED", ["before", "COMPLETED"], 2)


def test_a_file_is_copied_whole_through_many_waits_and_skips_count_once(sqlite_batch, tmp_path):
    (tmp_path / "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(20)))

    def process(row):
        return row if 1 / (int(row["n"]) % 10) else None

    reader, writer = CsvReader(tmp_path / "in.csv"), CsvWriter(tmp_path / "out.csv")
    skip = Skip(ZeroDivisionError, limit=2)
    step = Chunk("copy", reader, writer, process, size=3, skip=skip, throttle=before_every_chunk)
    step = sqlite_batch.job("copy", step).run().steps["copy"]

    assert (step.status, step.counts.read, step.counts.skipped, step.attempt) == ("COMPLETED", 20, 2, 8)
    assert (tmp_path / "out.csv").read_text().split() == ["n", *(str(n) for n in range(20) if n % 10)]
    assert not list(tmp_path.glob(".out*"))


@pytest.mark.parametrize("own_database", [False, True])
def test_partitions_wait_each_by_itself(sqlite_batch, sqlite_url, tmp_path, own_database):
    url = f"sqlite:///{tmp_path}/data.db" if own_database else sqlite_url
    metadata, engine = sa.MetaData(), sa.create_engine(url, poolclass=sa.NullPool)
    source, target = (sa.Table(name, metadata, sa.Column("id", sa.Integer, primary_key=True)) for name in "ab")
    metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(source.insert(), [{"id": n} for n in range(21)])

    options = {"size": 3, "throttle": before_every_chunk, "database": url if own_database else None}
    step = Partitioned(Chunk("copy", SqlReader(sa.select(source)), TableWriter(target), **options), grid_size=3)
    step = sqlite_batch.job("copy", step).run().steps["copy"]

    assert (step.status, step.counts.written, [each.attempt for each in step.partitions]) == ("COMPLETED", 21, [4] * 3)
    with engine.connect() as connection:
        assert sorted(connection.scalars(sa.select(target))) == list(range(21))


def test_waits_change_no_idempotency_key(sqlite_batch):
    def keys_with(name, throttle):
        keys = []

        def process(item):
            keys.append(current_step().idempotency_key.removeprefix(current_step().step_key))

        step = Chunk("call", lambda ctx: range(7), lambda *_: None, process, size=2, resume="count", throttle=throttle)
        assert sqlite_batch.job(name, step).run().status == "COMPLETED"
        return keys

    assert keys_with("waits", before_every_chunk) == keys_with("hurries", None)


def test_an_iterable_that_has_changed_during_a_wait_fails_the_step(sqlite_batch):
    written = []
    options = {"size": 2, "resume": "count", "throttle": before_every_chunk}
    step = Chunk("copy", lambda ctx: range(len(written), 200), lambda items, ctx: written.extend(items), **options)
    assert "other items in their place" in sqlite_batch.job("copy", step).run().error.message
    assert written == [0, 1]


class NoPosition(Reader):
    def open(self, ctx, checkpoint):
        self.items = iter(range(1, 5))

    def read(self):
        return next(self.items, None)

    def checkpoint(self):
        return None


class InMemory(Writer):
    def finish(self):
        """It would publish only what it got since the last wait."""


def test_a_reader_or_a_writer_that_cannot_go_on_after_a_wait_is_refused(sqlite_batch):
    with pytest.raises(DefinitionError, match="throttle and resume='start'"):
        Chunk("copy", lambda ctx: [], lambda *_: None, resume="start", throttle=before_every_chunk)
    for writer in (InMemory(), MultiWriter(lambda *_: None, InMemory())):
        with pytest.raises(DefinitionError, match="InMemory has no checkpoint"):
            Chunk("copy", NoPosition(), writer, throttle=before_every_chunk)

    step = Chunk("copy", NoPosition(), lambda *_: None, size=2, throttle=lambda ctx: None)
    execution = sqlite_batch.job("copy", step).run()
    assert "checkpoint() returned None" in execution.error.message and execution.steps["copy"].counts.written == 0


def test_a_throttle_must_be_a_function_that_gives_none_or_a_wait(sqlite_batch):
    with pytest.raises(DefinitionError, match=r"a function of ctx, or Wait\(seconds\)"):
        Chunk("copy", lambda ctx: [], lambda *_: None, resume="count", throttle=1)
    step = Chunk("copy", lambda ctx: [], lambda *_: None, resume="count", throttle=lambda ctx: True)
    assert "must return None to go on, or Wait(seconds)" in sqlite_batch.job("copy", step).run().error.message


def test_a_wait_as_the_throttle_is_a_pause_between_chunks(sqlite_batch):
    crank, written = Crank(sqlite_batch), []
    step = Chunk("copy", lambda ctx: range(5), lambda items, _: written.extend(items), None, 2, resume="count")
    execution = sqlite_batch.job("copy", replace(step, throttle=Wait(600))).launch()
    for expected in (2, 4, 5):
        crank.wake()
        assert written == list(range(expected))
        assert expected == 5 or execution.waiting_for[0].endswith("its throttle pauses it after each chunk.")
    assert execution.status == "COMPLETED"


def test_a_throttle_that_never_lets_the_step_begin_is_told_how_to_pause(sqlite_batch, caplog):
    crank = Crank(sqlite_batch)
    step = Chunk("copy", lambda ctx: [1], lambda *_: None, resume="count", throttle=lambda ctx: Wait(600))
    execution = sqlite_batch.job("copy", step).launch()
    for _ in range(6):
        crank.wake()
    assert "throttle=Wait(seconds)" in execution.waiting_for[0] and caplog.text.count("throttle=Wait(seconds)") == 1


def wait(*_):
    return Wait(1)


@pytest.mark.parametrize(
    "options",
    [
        {"writer": wait},
        {"writer": type("Waiting", (Writer,), {"write": wait})()},
        {"processor": wait, "skip": Skip(Exception, limit=5)},
        {"listeners": [SimpleNamespace(before_step=wait)]},
        {"listeners": [SimpleNamespace(before_chunk=wait)]},
    ],
)
def test_other_code_of_a_chunk_step_cannot_wait(sqlite_batch, options):
    step = Chunk("copy", lambda ctx: [1], resume="count", **{"writer": lambda *_: None} | options)
    execution = sqlite_batch.job("copy", step).run()
    assert "give the step throttle=" in execution.error.message and execution.steps["copy"].counts.written == 0
