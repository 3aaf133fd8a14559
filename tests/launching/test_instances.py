"""Which launches meet which instance, and what may be done with it."""

import time
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

from batch_celery import (
    AlreadyComplete,
    AlreadyRunning,
    Flow,
    InvalidAction,
    InvalidParameters,
    JobStep,
    NotFound,
    NotIdentifying,
    Tasklet,
    WaitTimeout,
)
from tests.flows.scripted import ran, step

NOON = datetime(2026, 1, 2, 12, 0, 0, 1, UTC)


class Shop(Enum):
    NORTH = "north"


@dataclass
class Plain:
    day: date
    shop: Shop = Shop.NORTH
    fee: Decimal = Decimal("0.10")
    size: Annotated[int, NotIdentifying] = 10
    note: Annotated[str, NotIdentifying] | None = None


class Model(pydantic.BaseModel):
    day: date
    shop: Shop = Shop.NORTH
    fee: Decimal = Decimal("0.10")
    size: Annotated[int, NotIdentifying] = 10
    note: Annotated[str, NotIdentifying] | None = None


each_model = pytest.mark.parametrize("model", [Plain, Model])


def test_equal_values_are_one_instance_and_different_ones_are_two(batch):
    job = batch.job("job", step("a"))
    same = [
        ({}, None),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"at": NOON}, {"at": NOON.astimezone(timezone(timedelta(hours=9)))}),
        ({"fee": Decimal("1.50")}, {"fee": Decimal("1.5")}),
        ({"n": 1, "rate": 0.25, "whole": 100.0}, {"n": "1", "rate": "0.25", "whole": 100}),
        ({"day": date(2026, 1, 2), "in": [Path("a/b")]}, {"day": "2026-01-02", "in": ["a/b"]}),
        ({"dry": True, "wet": False, "fee": Decimal("9.90")}, {"dry": "true", "wet": "False", "fee": "9.9"}),
    ]
    for one, other in same:
        first = job.run(one)
        with pytest.raises(AlreadyComplete, match=r"has already completed.*new=True") as refusal:
            job.run(other)
        assert refusal.value.execution_id == first.id
    values = [NOON + timedelta(microseconds=1), 1, "01", "1.1", "1.10", True, None, "None", "a", "A", "a ", "á"]

    assert {job.run({"at": value}).status for value in values} == {"COMPLETED"}
    assert len(batch.executions()) == len(same) + len(values)


def test_a_restart_from_another_time_zone_meets_the_same_instance(batch, monkeypatch):
    job, params = (
        batch.job("job", Flow(step("a"), step("b", OSError))),
        {"at": NOON, "naive": NOON.replace(tzinfo=None)},
    )
    job.run(params)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            restart = job.run(params)
    finally:
        time.tzset()

    assert (ran(restart), restart.params) == ("COMPLETED: b", params)


def test_job_names_that_differ_in_case_are_different_jobs(batch):
    jobs = [batch.job(name, Flow(step("a"), step("A"))) for name in ("load", "LOAD")]

    assert [ran(job.run()) for job in jobs] == ["COMPLETED: a A"] * 2


@each_model
def test_steps_get_parameters_in_their_declared_types(sqlite_batch, model):
    seen = []
    job = sqlite_batch.job("job", Tasklet("a", lambda ctx: seen.append(dict(ctx.params))), params=model)

    job.run({"day": "2026-01-02", "shop": "north", "size": "5"})

    assert seen == [{"day": date(2026, 1, 2), "shop": Shop.NORTH, "fee": Decimal("0.10"), "size": 5, "note": None}]
    with pytest.raises(AlreadyComplete):
        job.run(model(day=date(2026, 1, 2)))


def test_a_default_is_the_same_instance_as_that_value_typed_in(sqlite_batch):
    @dataclass
    class Loose:
        rate: float = 1
        fee: Decimal = 0
        path: Path = "in.csv"

    job = sqlite_batch.job("job", step("a"), params=Loose)

    assert repr(job.run().params) == repr({"rate": 1.0, "fee": Decimal(0), "path": Path("in.csv")})
    with pytest.raises(AlreadyComplete):
        job.run({"rate": "1", "fee": "0", "path": "in.csv"})


def test_a_pydantic_model_goes_through_its_validators_once(sqlite_batch):
    class Prefixed(pydantic.BaseModel):
        table: Annotated[str, pydantic.AfterValidator(lambda text: f"raw_{text}")]

    job = sqlite_batch.job("job", step("a"), params=Prefixed)

    assert job.run(Prefixed(table="fees")).params == {"table": "raw_fees"}


@each_model
def test_a_restart_may_change_only_what_does_not_identify(sqlite_batch, model):
    job = sqlite_batch.job("job", Flow(step("a"), step("b", OSError, OSError)), params=model)
    job.run({"day": "2026-01-02"})

    second = job.run({"day": "2026-01-02", "size": 1, "note": "again"})
    with pytest.raises(InvalidParameters, match="would change what identifies"):
        second.restart({"day": "2026-01-03"})
    third = second.restart({"size": 2}, here=True)

    assert (ran(second), ran(third), third.params.size, third.params.note) == ("FAILED: b!", "COMPLETED: b", 2, "again")


@pytest.mark.parametrize(
    ("model", "params", "problem"),
    [
        (Plain, {}, "the parameter 'day' is missing"),
        (Model, {"day": "soon"}, "day='soon'"),
        (Plain, {"dya": "2026-01-02"}, "no parameter 'dya'. Did you mean 'day'?"),
        (Model, {"day": "2026-01-02", "shop": "south"}, "shop='south'"),
        (None, {"ids": {1, 2}}, "params['ids'] is not JSON"),
        (None, {"rate": float("nan")}, "params['rate'] is not JSON"),
        (None, {1: "one"}, "JSON keys are text"),
        (None, Path("file.csv"), "must be a dict"),
    ],
)
def test_bad_parameters_get_one_message_and_launch_nothing(sqlite_batch, model, params, problem):
    with pytest.raises(InvalidParameters) as refusal:
        sqlite_batch.job("nightly", step("a"), params=model).launch(params)

    assert problem in str(refusal.value)
    assert "'nightly'" in str(refusal.value)
    assert sqlite_batch.executions() == []


def test_an_unknown_job_or_execution_is_named(sqlite_batch):
    sqlite_batch.job("nightly", step("a"))

    with pytest.raises(NotFound, match=r"no job named 'nihgtly'\. Did you mean 'nightly'"):
        sqlite_batch.launch("nihgtly")
    with pytest.raises(NotFound, match="no execution 7"):
        sqlite_batch.execution(7)


def test_new_makes_an_instance_that_only_its_own_restart_meets(batch):
    job = batch.job("job", Flow(step("a"), step("b", None, OSError)))
    job.run()

    forced = job.run(new=True)

    assert ran(forced) == "FAILED: a b!"
    assert ran(job.run(new=True)) == "COMPLETED: a b"
    assert ran(forced.restart(here=True)) == "COMPLETED: b"


def test_a_new_instance_gets_new_child_instances_which_a_restart_meets_again(batch):
    inner = batch.job("inner", Flow(step("a"), step("b", None, None, OSError)))
    parent = batch.job("parent", JobStep("run", batch.job("child", JobStep("run", inner))))

    assert [parent.run().status, parent.run(new=True).status] == ["COMPLETED"] * 2
    assert parent.run(new=True).restart(here=True).status == "COMPLETED"
    assert [ran(each) for each in batch.executions("inner", limit=2)] == ["COMPLETED: b", "FAILED: a b!"]


def test_a_launch_with_no_worker_waits_says_why_and_can_be_stopped(batch):
    job = batch.job("job", step("a", start_limit=1))
    queued = job.launch()

    with pytest.raises(AlreadyRunning):
        job.launch()
    with pytest.raises(WaitTimeout, match="no worker is running"):
        queued.wait(0)
    with pytest.raises(InvalidAction, match="Stop it"):
        queued.abandon()

    assert ran(queued.stop()) == "STOPPED: a^"
    assert ran(job.run()) == "COMPLETED: a"


def test_an_abandoned_instance_is_never_launched_again(batch):
    job = batch.job("job", step("a", OSError, OSError))
    first, second = job.run(), job.run()

    with pytest.raises(InvalidAction, match=f"restarted as execution {second.id}"):
        first.abandon()
    assert (second.abandon().status, second.exit_code) == ("ABANDONED", "FAILED")
    for again in (job.launch, first.restart):
        with pytest.raises(AlreadyComplete, match="was abandoned"):
            again()


def test_a_completed_execution_cannot_be_stopped_abandoned_or_restarted(sqlite_batch):
    done = sqlite_batch.job("job", step("a")).run()

    for action, error in ((done.stop, InvalidAction), (done.abandon, InvalidAction), (done.restart, AlreadyComplete)):
        with pytest.raises(error):
            action()
    assert [each.status for each in sqlite_batch.executions()] == ["COMPLETED"]
