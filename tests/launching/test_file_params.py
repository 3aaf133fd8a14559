"""A parameter that names input files means the same files however, and wherever, it is written."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from batch_celery import AlreadyComplete, Chunk, Flow, InvalidParameters, JobStep, Param, Partitioned, end
from batch_celery.items import CsvReader, one_per_file
from batch_celery.model.params import ParamsModel
from tests.flows.scripted import step

LOAD = Chunk("load", CsvReader(Param("path")), lambda rows, ctx: None)


@dataclass
class Typed:
    path: Path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "in [1]"
    folder.mkdir()
    (folder / "a.csv").write_text("id,fee\n1,2\n")
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.parametrize(
    ("flow", "model"),
    [(LOAD, Typed), (Partitioned(LOAD), None), (Partitioned(LOAD, one_per_file(Param("path"))), None)],
)
def test_every_spelling_of_a_path_is_one_instance(sqlite_batch, folder, flow, model):
    job = sqlite_batch.job("job", flow, params=model)

    assert job.run({"path": "a.csv"}).counts.written == 1
    for path in ("./a.csv", Path("a.csv"), folder / "a.csv", f"../{folder.name}//a.csv"):
        with pytest.raises(AlreadyComplete):
            job.launch({"path": path})


@pytest.mark.parametrize("path", ["a.csv", "*.csv", ["a.csv"]])
def test_a_process_in_another_folder_reads_the_file_that_the_launch_meant(sqlite_batch, tmp_path, monkeypatch, path):
    queued = sqlite_batch.job("job", LOAD).launch({"path": path}).stop()
    (tmp_path / "a.csv").write_text("id,fee\n1,2\n3,4\n")
    monkeypatch.chdir(tmp_path)

    assert queued.restart(here=True).counts.written == 1


def test_a_parent_and_a_launch_by_name_know_the_parameter_too(sqlite_batch, folder):
    parent = sqlite_batch.job("parent", JobStep("run", sqlite_batch.job("child", LOAD)))
    by_name = ParamsModel.from_description("parent", parent.graph["params"], parent.graph["files"])

    assert parent.launch({"path": "a.csv"}).params == {"path": str(folder / "a.csv")}
    assert by_name.check({"path": "a.csv"}).values == {"path": str(folder / "a.csv")}


def test_a_launch_without_the_path_is_refused_if_every_run_needs_it(sqlite_batch, folder):
    ask = step("ask")
    with pytest.raises(InvalidParameters, match=r"needs the parameter 'path'.*\['pth'\]"):
        sqlite_batch.job("always", Flow(ask, LOAD)).launch({"pth": "a.csv"})
    for path in (5, "", None, ["a.csv", 5]):
        with pytest.raises(InvalidParameters, match="path"):
            sqlite_batch.launch("always", {"path": path})
    assert sqlite_batch.executions() == []

    perhaps = sqlite_batch.job("perhaps", Flow(ask).on(ask, {"COMPLETED": end(), "FILE": LOAD}))
    planned = sqlite_batch.job("planned", Partitioned(LOAD, lambda ctx, size: {"one": {"path": "a.csv"}}))
    assert (perhaps.run().status, planned.run().counts.written) == ("COMPLETED", 1)
