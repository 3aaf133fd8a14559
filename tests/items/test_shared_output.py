"""Runs that write to one path never mix their files."""

import json
from pathlib import Path

import pytest

from batch_celery import Chunk, Flow, Partitioned, Tasklet
from batch_celery.items import CsvReader, CsvWriter
from tests.conftest import open_batch


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(100, 160)))


def export(tag, parts, path="out/o.csv", second=lambda: None):
    """`parts` is a number of partitions, their names, or None. `second` is called as the second one begins."""
    begun = []

    class Listener:
        def before_step(self, ctx):
            begun.append(ctx.partition_name)
            if len(begun) == 2:
                second()

    step = Chunk(
        "export",
        reader=CsvReader("in.csv"),
        processor=lambda row: {"tag": tag},
        writer=CsvWriter(path),
        listeners=[Listener()],
    )
    if isinstance(parts, str):
        return Partitioned(step, lambda ctx, size: {name: {} for name in parts})
    return step if parts is None else Partitioned(step, grid_size=parts)


def files():
    return {path.name: "".join(set(path.read_text().split()[1:])) for path in Path("out").glob("o*.csv")}


def broken():
    raise OSError("The disk is full.")


PLANS = pytest.mark.parametrize(("first", "later"), [("xy", "xy"), ("xy", "wx"), (2, 3), (12, 2), (2, "xy"), (2, None)])


@PLANS
def test_a_failed_run_cannot_go_on_once_another_has_replaced_its_files(batch, first, later):
    failed = batch.job("a", export("A", first, second=broken)).run()
    assert (
        batch.job("b", export("B", later, "out/o.csv" if later is None else "out/o-{partition}.csv")).run().status
        == "COMPLETED"
    )

    again = failed.restart(here=True)

    assert again.status == "FAILED"
    assert "replaced by execution 2 of job 'b'" in again.error.message
    assert set(files().values()) == {"B"}


@pytest.mark.parametrize(("first", "later"), [("xy", "xy"), (3, 2)])
def test_a_run_is_refused_while_another_has_the_path_and_replaces_all_afterwards(
    sqlite_url, sqlite_batch, first, later
):
    other, seen = sqlite_batch.job("b", export("B", later)), []
    running = sqlite_batch.job("a", export("A", first, second=lambda: seen.append(other.run()))).run()

    assert (running.status, set(files().values())) == ("COMPLETED", {"A"})
    assert "in use by execution 1 of job 'a'" in seen[0].error.message
    assert (other.run().status, list(files().values())) == ("COMPLETED", ["B", "B"])


def test_a_refused_run_stays_refused_when_the_other_ends_in_the_meantime(sqlite_batch):
    waiting = sqlite_batch.job("a", export("A", "xy", second=broken)).run().restart()

    assert sqlite_batch.job("b", export("B", "yx", second=waiting.stop)).run().status == "FAILED"
    assert (waiting.restart(here=True).status, files()) == ("COMPLETED", {"o-x.csv": "A", "o-y.csv": "A"})


def test_a_run_of_another_repository_is_noticed(sqlite_batch, tmp_path):
    with open_batch(f"sqlite:///{tmp_path}/other.sqlite3") as elsewhere:
        other = elsewhere.job("a", export("B", "xy"))
        assert sqlite_batch.job("a", export("A", "xy", second=other.run)).run().status == "FAILED"
    assert files() == {"o-x.csv": "B", "o-y.csv": "B"}


def test_runs_with_other_partition_names_share_a_path(sqlite_batch):
    other = sqlite_batch.job("b", export("B", "z"))

    assert sqlite_batch.job("a", export("A", "xy", second=other.run)).run().status == "COMPLETED"
    assert files() == {"o-x.csv": "A", "o-y.csv": "A", "o-z.csv": "B"}


def test_a_run_that_fails_leaves_no_numbered_file_of_the_run_before(sqlite_batch):
    sqlite_batch.job("a", export("A", 3)).run()
    failed = sqlite_batch.job("b", export("B", 2, second=broken)).run()

    assert files() == {"o-part1.csv": "B"}
    assert (failed.restart(here=True).status, files()) == ("COMPLETED", {"o-part1.csv": "B", "o-part2.csv": "B"})


def test_a_file_that_merges_the_partitions_leaves_them_alone(sqlite_batch):
    merge = Chunk("merge", reader=CsvReader("out/o-*.csv"), writer=CsvWriter("out/o.csv"))
    sqlite_batch.job("a", Flow(export("A", 2), merge)).run()

    assert sqlite_batch.job("b", merge).run().status == "COMPLETED"
    assert files() == {"o-part1.csv": "A", "o-part2.csv": "A", "o.csv": "A"}


def test_a_runs_file_of_a_later_release_is_refused_and_no_file_is_touched(sqlite_batch):
    sqlite_batch.job("a", export("A", 2)).run()
    (runs,) = Path("out").glob(".*.runs")
    stored = json.loads(runs.read_text())
    assert (stored["v"], [run["job_name"] for run in stored["runs"]]) == (1, ["a"])
    runs.write_text(json.dumps(stored | {"v": 2}))

    error = sqlite_batch.job("b", export("B", 2)).run().error

    assert runs.name in str(error)
    assert "format version 2" in str(error)
    assert files() == {"o-part1.csv": "A", "o-part2.csv": "A"}


def test_the_numbered_files_of_the_first_release_are_removed(sqlite_batch):
    Path("out").mkdir()
    Path("out/.o.csv.12b0ffd26c2759ed.partitions").write_text(json.dumps(["part1", "part2", "part3"]))
    Path("out/o-part3.csv").write_text("tag\nA\n")

    sqlite_batch.job("b", export("B", 2)).run()

    assert files() == {"o-part1.csv": "B", "o-part2.csv": "B"}


@pytest.mark.parametrize("parts", [None, 2, "xy"])
def test_a_restart_does_not_hand_another_run_s_files_to_a_later_step(batch, parts):
    sent, faults = [], [broken]

    def send(ctx):
        while faults:
            faults.pop()()
        sent.append(set(files().values()))

    job = batch.job("a", Flow(export("A", parts), Tasklet("send", send)))
    assert job.run().status == "FAILED"
    assert batch.job("b", export("B", parts)).run().status == "COMPLETED"

    refused = job.run()

    assert "replaced by execution 2 of job 'b'" in refused.error.message
    assert sent == []
    assert (refused.restart(here=True, accept_changed_files=True).status, sent) == ("COMPLETED", [{"B"}])


def test_a_job_may_change_its_own_output_before_a_restart(sqlite_batch):
    def sign(ctx):
        if "signed" not in (text := Path("out/o.csv").read_text()):
            Path("out/o.csv").write_text(f"{text}signed")
            broken()

    assert sqlite_batch.job("b", export("B", None)).run().status == "COMPLETED"
    job = sqlite_batch.job("a", Flow(export("A", None), Tasklet("sign", sign)))
    assert [job.run().status, job.run().status] == ["FAILED", "COMPLETED"]
