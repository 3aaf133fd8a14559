"""`WaitForFile`, and a load of what it finds."""

import gzip
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import fsspec
import pytest

from batch_celery import Chunk, DefinitionError, Flow, Listener, Param, Partitioned, Tasklet, WaitForFile, end, fail
from batch_celery.api.arrivals import inbox as inbox_module
from batch_celery.api.arrivals.looking import Look
from batch_celery.errors import RepositoryUnavailable
from batch_celery.items import CsvReader, one_per_file
from tests.storage.support import zipped
from tests.waiting.crank import Crank

CODES = ("NO_FILE", "STILL_GROWING", "ALREADY_LOADED", "LOAD_UNFINISHED")


class Inbox:
    """A folder, a job that loads from it, a worker, and a clock that moves only when the test says so."""

    def __init__(self, batch, folder, monkeypatch):
        self.batch, self.folder, self.crank = batch, folder, Crank(batch)
        self.loaded, self.runs, self.now = [], 0, None
        folder.mkdir()

        def clock(look, real=Look.clock):
            self.now = self.now or real(look)
            return self.now

        monkeypatch.setattr(Look, "clock", clock)

    def define(self, path="*.csv", *, routed=False, between=(), partitioned=0, reads=None, **options):
        path = self.folder / path if isinstance(path, str) and "://" not in path else path
        wait = WaitForFile("wait", path, **{"stable_for": 0, "timeout": 0} | options)
        load = Chunk("load", CsvReader(self.folder / reads if reads else wait.files), self.write, size=1)
        load = Flow(*between, Partitioned(load, grid_size=partitioned) if partitioned else load)
        routes = {"COMPLETED": load} | {code: end(code) for code in CODES}
        self.job = self.batch.job("load", Flow(wait).on(wait, routes) if routed else Flow(wait, load))

    def write(self, rows, ctx):
        self.loaded += [float(row["amount"]) for row in rows]

    def put(self, name, *amounts):
        (self.folder / name).unlink(missing_ok=True)
        (self.folder / name).write_text("\n".join(map(str, ["amount", *amounts])))

    def launch(self, **params):
        self.runs += 1
        execution = self.job.launch({"run": self.runs, **params})
        self.crank.run()
        return execution

    def restart(self, execution):
        execution = execution.restart()
        self.crank.run()
        return execution

    def later(self, seconds):
        self.now += timedelta(seconds=seconds)
        self.crank.wake()


@pytest.fixture
def inbox(sqlite_batch, tmp_path, monkeypatch):
    return Inbox(sqlite_batch, tmp_path / "inbox", monkeypatch)


def test_a_half_copied_file_is_loaded_only_when_it_has_stopped_growing(inbox):
    inbox.define("day.csv", stable_for=30, timeout=3600)
    execution = inbox.launch()
    assert "day.csv is not there. It gives up at" in execution.waiting_for[0]

    inbox.put("day.csv", 1, 98)
    inbox.later(100), inbox.later(29)
    assert "day.csv must stay unchanged for 30 s" in execution.waiting_for[0]
    inbox.put("day.csv", 1, 98765.43)
    inbox.later(1), inbox.later(29)
    assert inbox.loaded == []

    inbox.later(1)
    assert (execution.status, execution.exit_code, inbox.loaded) == ("COMPLETED", "COMPLETED", [1, 98765.43])


def test_a_time_out_fails_the_step_and_a_restart_waits_afresh(inbox):
    inbox.define(timeout=60)
    execution = inbox.launch()
    inbox.later(60)
    assert "*.csv has not arrived in time" in execution.error.message and '"NO_FILE": end()' in execution.error.message

    execution = inbox.restart(execution)
    inbox.put("a.csv", 1)
    inbox.later(59)
    assert (execution.status, inbox.loaded) == ("COMPLETED", [1])


def test_an_empty_inbox_can_be_normal_and_a_growing_file_is_not_an_empty_inbox(inbox):
    inbox.define(routed=True, stable_for=30)
    assert inbox.launch().exit_code == "NO_FILE"

    inbox.put("a.csv", 1)
    growing = inbox.launch()
    inbox.put("a.csv", 1, 2)
    inbox.later(10)
    assert growing.exit_code == "STILL_GROWING"

    whole = inbox.launch()
    inbox.later(30)
    assert (whole.exit_code, inbox.loaded) == ("COMPLETED", [1, 2])


def test_a_time_out_that_is_routed_to_a_failure_can_be_restarted(inbox):
    wait, alerts = WaitForFile("wait", inbox.folder / "a.csv", stable_for=0, timeout=0), []
    alert = Tasklet("alert", lambda ctx: alerts.append(ctx.previous.exit_code))
    inbox.job = inbox.batch.job("load", Flow(wait).on(wait, {"COMPLETED": end(), "NO_FILE": fail(after=alert)}))
    execution = inbox.launch()
    assert (execution.status, alerts) == ("FAILED", ["NO_FILE"]) and "not arrived" in execution.error.message
    inbox.put("a.csv", 1)
    assert inbox.restart(execution).status == "COMPLETED"


@pytest.mark.parametrize(("partitioned", "reads"), [(0, None), (2, None), (0, "*.csv"), (2, "*.csv")])
def test_a_pattern_gives_the_reader_only_new_content_that_was_there_at_the_time(inbox, partitioned, reads):
    late = Tasklet("late", lambda ctx: inbox.put(f"late{inbox.runs}.csv", 100 * inbox.runs))
    inbox.define(between=[late], partitioned=partitioned, reads=reads)
    inbox.put("a.csv", 1), inbox.put("b.csv", 2), inbox.put("copy of a.csv", 1)
    first = inbox.launch()
    assert first.steps["wait"].state["files"] == [str(inbox.folder / name) for name in ("a.csv", "b.csv")]

    inbox.put("b again.csv", 2), inbox.put("c.csv", 3)
    assert (inbox.launch().status, inbox.loaded) == ("COMPLETED", [1, 2, 3, 100])


def test_a_leftover_is_waited_out_and_a_file_that_is_sent_again_is_an_answer_at_once(inbox, monkeypatch):
    inbox.define(routed=True, timeout=3600)
    inbox.put("a.csv", 1)
    first = inbox.launch()

    with monkeypatch.context() as patch:
        patch.setattr(inbox_module, "digest_of", None)  # A leftover is not read again.
        second = inbox.launch()
        assert f"a.csv holds what execution {first.id} of job 'load' loaded" in second.waiting_for[0]
        inbox.later(3600)
    assert (second.exit_code, second.steps["wait"].state["sent_again"]) == ("ALREADY_LOADED", [])

    inbox.put("b.csv", 1)
    third = inbox.launch()
    assert (third.exit_code, third.steps["wait"].state["sent_again"]) == (
        "ALREADY_LOADED",
        [str(inbox.folder / "b.csv")],
    )

    fourth = inbox.launch()
    inbox.put("a.csv", 2)
    inbox.later(10)
    assert (fourth.exit_code, inbox.loaded) == ("COMPLETED", [1, 2])


def test_what_was_loaded_outlives_a_purge_and_counts_only_for_its_job_and_unless_allowed(inbox):
    inbox.define(Param("file"), allow_loaded=Param("again"))
    inbox.put("a.csv", 1)
    file = str(inbox.folder / "a.csv")
    inbox.job.run({"file": file, "again": False}, new=True)
    assert inbox.batch.purge(older_than=0) == 1

    assert "an execution that is now purged" in inbox.launch(file=file, again=False).error.message
    assert inbox.batch.job("other", WaitForFile("wait", file, stable_for=0)).run().status == "COMPLETED"
    assert (inbox.launch(file=file, again=True).status, inbox.loaded) == ("COMPLETED", [1, 1])


@pytest.mark.parametrize(("partitioned", "reads"), [(0, None), (1, None), (2, None), (0, "*.csv"), (2, "*.csv")])
def test_a_failed_load_keeps_its_file_and_the_mended_content_counts_as_loaded(inbox, partitioned, reads):
    inbox.define(routed=True, partitioned=partitioned, reads=reads)
    inbox.put("a.csv", 1, "two")
    failed = inbox.launch()
    assert (failed.status, inbox.launch().exit_code) == ("FAILED", "LOAD_UNFINISHED")

    inbox.put("a.csv", 1, 2)
    assert inbox.restart(failed).status == "COMPLETED"
    inbox.put("b.csv", 1, 2)
    assert (inbox.launch().exit_code, inbox.loaded) == ("ALREADY_LOADED", [1, 2])


def test_a_restart_does_not_load_what_another_instance_has_loaded_under_the_same_name(inbox):
    inbox.define("day.csv")
    inbox.put("day.csv", "one")
    monday = inbox.launch()
    inbox.put("day.csv", 2)
    tuesday = inbox.launch()
    assert f"holds what execution {tuesday.id} of job 'load' loaded" in inbox.restart(monday).error.message
    assert inbox.loaded == [2]


def test_a_file_that_a_restart_refused_is_still_to_be_loaded(inbox):
    inbox.define("day.csv")
    inbox.put("day.csv", 1, "two")
    monday = inbox.launch()
    inbox.put("day.csv", 3, 4)
    monday = inbox.restart(monday)
    inbox.put("day.csv", 1, 2)
    assert (monday.status, inbox.restart(monday).status) == ("FAILED", "COMPLETED")
    inbox.put("day.csv", 3, 4)
    assert (inbox.launch().status, inbox.loaded) == ("COMPLETED", [1, 2, 3, 4])


def test_the_file_of_an_abandoned_instance_is_loaded_only_if_it_is_sent_anew(inbox):
    broken = [True]
    inbox.define(between=[Tasklet("check", lambda ctx: "OK" * (1 // (not broken)))])
    inbox.put("a.csv", 1)
    inbox.launch().abandon()
    broken.clear()

    refused = inbox.launch()
    assert "that one is ABANDONED. Remove the file." in refused.error.message
    shutil.copy(inbox.folder / "a.csv", inbox.folder / "b.csv")
    assert (inbox.restart(refused).status, inbox.loaded) == ("COMPLETED", [1])


@pytest.mark.parametrize("reads", [None, "*.csv", "a.csv"])
def test_a_file_that_changes_before_it_is_read_fails_the_load(inbox, reads):
    inbox.define(between=[Tasklet("overwrite", lambda ctx: inbox.put("a.csv", 98))], reads=reads)
    inbox.put("a.csv", 1)
    assert "has changed since step 'wait' found it" in inbox.launch().error.message and inbox.loaded == []


@pytest.mark.parametrize("names_the_pattern", [False, True])
def test_a_file_that_changes_before_its_own_partition_starts_fails_that_partition(inbox, names_the_pattern):
    def write(rows, ctx):
        inbox.write(rows, ctx), inbox.put("b.csv", 98)

    wait = WaitForFile("wait", inbox.folder / "*.csv", stable_for=0)
    reads, paths = (Param("path"), wait.path) if names_the_pattern else (wait.files, wait.files)
    load = Partitioned(Chunk("load", CsvReader(reads), write), one_per_file(paths))
    inbox.put("a.csv", 1), inbox.put("b.csv", 2)
    assert "b.csv has changed since step 'wait'" in inbox.batch.job("load", Flow(wait, load)).run().error.message
    assert inbox.loaded == [1]


def test_each_entry_of_a_list_needs_a_new_file_and_none_is_taken_until_then(inbox):
    class Writes(Listener):
        def before_step(self, ctx):
            ctx.connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS notes (n INTEGER)")

    inbox.define([inbox.folder / "b.csv", inbox.folder / "a.csv"], routed=True, listeners=[Writes()])
    inbox.put("a.csv", 1)
    assert inbox.launch().exit_code == "NO_FILE"
    inbox.put("b.csv", 2)
    assert inbox.launch().exit_code == "COMPLETED"
    inbox.put("a.csv", 3)
    assert inbox.launch().exit_code == "ALREADY_LOADED"
    inbox.put("b.csv", 4)
    assert (inbox.launch().exit_code, inbox.loaded) == ("COMPLETED", [2, 1, 4, 3])


@pytest.mark.parametrize("replaced", [False, True])
def test_a_step_that_is_lost_after_it_took_a_file_keeps_only_what_it_goes_on_to_load(inbox, monkeypatch, replaced):
    def record(claim, work, real=inbox_module.record):
        result = real(claim, work)
        if claim.unit.id == claim.unit.attempt == 1:
            if replaced:
                inbox.put("a.csv", 2)
            raise RepositoryUnavailable("cut off")
        return result

    monkeypatch.setattr(inbox_module, "record", record)
    inbox.define(routed=True)
    inbox.put("a.csv", 1)
    assert [each.outcome for each in inbox.launch().steps["wait"].attempts] == ["lost"]
    inbox.put("b.csv", 1)
    inbox.launch()
    assert inbox.loaded == ([2, 1] if replaced else [1])


def test_it_waits_for_a_url(inbox, tmp_path):
    store, folder = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    inbox.define(f"{folder}/*.csv", routed=True, stable_for=30, timeout=60)
    first = inbox.launch()
    store.pipe(f"{folder}/a.csv", b"amount\n1\n")
    inbox.later(10), inbox.later(30)
    store.pipe(f"{folder}/b.csv", b"amount\n1\n")
    second = inbox.launch()
    inbox.later(30)
    store.rm(folder, recursive=True)
    assert (first.exit_code, second.exit_code, inbox.loaded) == ("COMPLETED", "ALREADY_LOADED", [1])


def test_each_entry_of_a_list_can_have_its_own_reader(inbox):
    paths = [inbox.folder / "a*.csv", inbox.folder / "b*.csv"]
    loads = [Chunk(path.name[0], CsvReader(path), inbox.write) for path in paths]
    inbox.job = inbox.batch.job("load", Flow(WaitForFile("wait", paths, stable_for=0, timeout=0), *loads))
    inbox.put("a1.csv", "one"), inbox.put("b1.csv", 2)
    failed = inbox.launch()
    inbox.put("a1.csv", 1)
    assert inbox.restart(failed).status == "COMPLETED"
    inbox.put("a2.csv", 3), inbox.put("a3.csv", 1), inbox.put("b2.csv", 3)
    assert (inbox.launch().status, inbox.loaded) == ("COMPLETED", [1, 2, 3, 3])


def test_another_pattern_is_refused_if_it_matches_a_file_that_was_not_taken(inbox):
    inbox.define("*", reads="*.csv")
    inbox.put("a.csv", 1)
    assert inbox.launch().status == "COMPLETED"
    inbox.put("b.csv", 2)
    assert "a.csv, which the wait for" in inbox.launch().error.message and inbox.loaded == [1]


def test_a_reader_goes_by_the_later_of_two_waits(inbox):
    def load(name):
        wait = WaitForFile(name, inbox.folder / "*.csv", stable_for=0, timeout=0)
        return Flow(wait, Chunk(f"load_{name}", CsvReader(wait.path), inbox.write))

    inbox.put("a.csv", 1), inbox.put("b.csv", 2)
    send = Tasklet("send", lambda ctx: inbox.put("b.csv", 3))
    assert inbox.batch.job("load", Flow(load("first"), send, load("second"))).run().status == "COMPLETED"
    assert inbox.loaded == [1, 2, 3]


def test_a_folder_that_is_not_there_is_not_an_empty_inbox(inbox):
    inbox.define("typo/*/*.csv", routed=True, timeout=60)
    execution = inbox.launch()
    assert f"The folder {inbox.folder}/typo does not exist" in execution.waiting_for[0]
    inbox.later(60)
    assert execution.status == "FAILED" and '"NO_FOLDER": end()' in str(execution.error)


def test_content_is_recognised_however_it_is_packed(inbox):
    inbox.define("*", routed=True)
    inbox.put("a.csv", 1)
    assert inbox.launch().exit_code == "COMPLETED"
    (inbox.folder / "b.csv.gz").write_bytes(gzip.compress(b"amount\n1"))
    (inbox.folder / "c.zip").write_bytes(zipped({"c.csv": "amount\n1"}))
    assert (inbox.launch().exit_code, inbox.loaded) == ("ALREADY_LOADED", [1])


@pytest.mark.parametrize(("awaits", "loaded"), [("*.zip", [1, 2, 1, 3]), ("*.zip/*.csv", [1, 2, 3])])
def test_a_zip_counts_as_a_whole_unless_its_files_are_awaited(inbox, awaits, loaded):
    inbox.define(awaits, reads="*.zip/*.csv", routed=True)
    for day, amounts in enumerate([(1, 2), (2, 1), (1, 3)]):
        (inbox.folder / f"{day}.zip").write_bytes(zipped({f"{day}{each}.csv": f"amount\n{each}" for each in amounts}))
        assert inbox.launch().exit_code == ("ALREADY_LOADED" if day == 1 else "COMPLETED")
    assert inbox.loaded == loaded


def test_it_waits_for_the_end_of_a_zip(inbox):
    inbox.define("day.zip/*.csv", timeout=60)
    (inbox.folder / "day.zip").write_bytes(b"PK\3\4")
    execution = inbox.launch()
    with zipfile.ZipFile(inbox.folder / "day.zip", "w") as archive:
        archive.writestr("a.csv", "amount\n1\n"), archive.writestr("b.csv", "amount\n2\n")
    inbox.later(10)
    assert (execution.status, inbox.loaded) == ("COMPLETED", [1, 2])


def test_of_two_instances_at_once_only_one_loads_a_file(batch, tmp_path, monkeypatch):
    inbox, both = Inbox(batch, tmp_path / "inbox", monkeypatch), threading.Barrier(2, timeout=60)
    inbox.define(routed=True)
    inbox.put("a.csv", 1), inbox.put("b.csv", 2)

    def record(claim, work, real=inbox_module.record):
        both.wait()
        return real(claim, work)

    monkeypatch.setattr(inbox_module, "record", record)
    with ThreadPoolExecutor(2) as pool:
        codes = sorted(pool.map(lambda run: inbox.job.run({"run": run}).exit_code, (1, 2)))
    assert (codes, inbox.loaded) == (["ALREADY_LOADED", "COMPLETED"], [1, 2])


@pytest.mark.parametrize(
    "options", [{"path": ""}, {"path": []}, {"path": 7}, {"timeout": -1}, {"every": 0}, {"stable_for": None}]
)
def test_bad_options_are_refused_at_definition(options):
    with pytest.raises(DefinitionError, match=f"The {next(iter(options))} of step 'wait' must be"):
        WaitForFile("wait", **{"path": "a.csv"} | options)


def test_a_broken_file_that_was_replaced_under_another_name(inbox):
    inbox.define()
    inbox.put("a.csv", '"1')
    failed = inbox.launch()
    (inbox.folder / "a.csv").unlink()
    inbox.put("again.csv", 1, 2)

    failed = inbox.restart(failed)
    assert "a.csv does not exist" in failed.error.message
    assert "give that file this name" in failed.error.message

    (inbox.folder / "again.csv").rename(inbox.folder / "a.csv")
    assert (inbox.restart(failed).status, inbox.loaded) == ("COMPLETED", [1, 2])
    inbox.put("z.csv", 1, 2)
    assert "z.csv holds what execution" in inbox.launch().error.message
