"""The same launch means the same instance, after a release has changed the job's parameters."""

import itertools
import time
from contextlib import ExitStack
from dataclasses import field, make_dataclass
from datetime import date, timedelta
from functools import partial
from typing import Annotated
from uuid import uuid4

import pydantic
import pytest
import sqlalchemy as sa

from batch_celery import AlreadyComplete, DefinitionChanged, Flow, InvalidParameters, JobStep, NotIdentifying, Tasklet
from batch_celery.engine import definitions
from batch_celery.pipelines import Pipeline
from tests.conftest import open_batch
from tests.flows.scripted import ran, step

DAY = {"day": "2026-12-01"}
DE, FR = ("entity", str, "DE"), ("entity", str, "FR")
only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def model(*fields):
    return make_dataclass("Day", [("day", date), *fields])


def with_factory(name, kind, factory):
    return model((name, kind, field(default_factory=factory)))


@pytest.fixture
def release(database_url):
    """Defines the job as a fresh process would. Its second step follows `outcomes`."""
    with ExitStack() as stack:

        def define(params, *outcomes):
            batch = stack.enter_context(open_batch(database_url))
            return batch.job("job", Flow(step("load"), step("post", *outcomes)), params=params)

        yield define


CHANGES = {
    "added": (model(), model(DE)),
    "added to pydantic": (model(), pydantic.create_model("Day", day=date, entity=(str, "DE"), fee=(float, 1))),
    "added list": (model(), with_factory("shops", list[str], lambda: ["north"])),
    "removed": (model(DE), model()),
    "replaced": (model(DE), model(("shop", str, "north"))),
    "first model": (None, model(DE)),
    "now identifying": (model(("entity", Annotated[str, NotIdentifying], "DE")), model(DE)),
    "no longer identifying": (model(DE), model(("entity", Annotated[str, NotIdentifying], "FR"))),
}


@only_sqlite
@pytest.mark.parametrize("change", CHANGES)
def test_the_same_launch_restarts_and_is_then_refused_by_either_version_even_after_a_purge(release, change):
    before, after = release(CHANGES[change][0], OSError), release(CHANGES[change][1])
    before.run(DAY)

    assert ran(after.run(DAY)) == "COMPLETED: post"
    for purged in (2, 0):
        for job in (before, after):
            with pytest.raises(AlreadyComplete, match="would repeat all of the work"):
                job.run(DAY)
        assert after.batch.purge(0) == purged
    assert ran(after.run({"day": "2026-12-02"})) == "COMPLETED: load post"


def test_only_the_default_of_an_added_parameter_means_the_earlier_instance(release):
    release(model()).run(DAY)
    job = release(model(DE))

    with pytest.raises(AlreadyComplete):
        job.run(DAY | {"entity": "DE"})
    assert ran(job.run(DAY | {"entity": "FR"})) == "COMPLETED: load post"


def test_a_purged_instance_of_the_first_release_stays_refused(release, db):
    job = release(model(DE))
    job.batch.migrate()
    graph = (
        '{"flows": [{"start": "load", "nodes": {"load": {"kind": "step"}}}], "steps": {"load": {"kind": "tasklet"}}, '
        r'"restartable": true, "params": "{\"day\":{\"type\":\"date\",\"optional\":false,\"identifying\":true}}"}'
    )
    row = {
        "key": "d87646d2144e8f73289afdef0ce7c1663a550a521b3c49e67f1ab32961cd62b9",
        "params": '{"day":{"$type":"date","value":"2026-12-01"}}',
    }
    with db.begin() as connection:
        connection.execute(sa.text("INSERT INTO batch_definition VALUES ('old', :graph)"), {"graph": graph})
        connection.execute(sa.text("INSERT INTO batch_instance VALUES (7, 'job', :key, :params, 'COMPLETED')"), row)

    with pytest.raises(AlreadyComplete, match="purged"):
        job.run(DAY)


@only_sqlite
@pytest.mark.parametrize("purge", [False, True])
def test_a_changed_default_must_be_spelt_out_for_an_instance_that_had_the_old_one(release, purge):
    before, after = release(model(DE)), release(model(FR))
    before.run(DAY)
    before.run({"day": "2026-12-02", "entity": "IT"})
    if purge:
        before.batch.purge(0)

    with pytest.raises(DefinitionChanged, match=r"Give entity=DE to mean that instance.*entity=FR.*work again"):
        after.run(DAY)
    with pytest.raises(AlreadyComplete):
        after.run(DAY | {"entity": "DE"})
    assert ran(after.run(DAY | {"entity": "FR"})) == ran(after.run({"day": "2026-12-02"})) == "COMPLETED: load post"


@only_sqlite
def test_the_default_of_another_job_is_not_taken_for_an_earlier_one(release):
    job = release(model(DE))
    job.batch.job("other", step("load"), params=model(FR)).run(DAY)
    job.run(DAY | {"entity": "FR"})

    assert ran(job.run(DAY)) == "COMPLETED: load post"


@pytest.mark.parametrize("entity", [DE, ("entity", str)], ids=["optional", "required"])
def test_a_launch_is_refused_if_a_removed_parameter_had_been_given(release, entity):
    failed = release(model(entity), OSError).run(DAY | {"entity": "FR"})
    job = release(model())

    with pytest.raises(DefinitionChanged, match=f"entity=FR.*restart execution {failed.id}"):
        job.run(DAY)
    assert ran(job.batch.execution(failed.id).restart(here=True)) == "COMPLETED: post"
    assert ran(job.run({"day": "2026-12-02"})) == "COMPLETED: load post"


@only_sqlite
def test_an_added_default_that_changes_daily_restarts_once_and_then_tells_runs_apart(release):
    today = [date(2026, 12, 1)]
    release(model(), OSError).run(DAY)
    job = release(with_factory("on", date, lambda: today[0]))

    assert ran(job.run(DAY)) == "COMPLETED: post"
    with pytest.raises(AlreadyComplete):
        job.run(DAY)
    today[0] = date(2026, 12, 2)
    assert ran(job.run(DAY)) == "COMPLETED: load post"


@only_sqlite
def test_a_restart_gives_added_parameters_their_defaults_and_no_other_identifying_value(release, database_url):
    failed = release(model(("gone", int, 1)), OSError, OSError).run(DAY)
    seen, calls = [], itertools.count()

    def post(ctx):
        seen.append((ctx.params.entity, ctx.params.shops, ctx.params.size))
        assert next(calls)

    added = model(DE, ("shops", list, field(default_factory=list)), ("size", Annotated[int, NotIdentifying], 1))
    with open_batch(database_url) as batch:
        batch.job("job", Flow(step("load"), Tasklet("post", post)), params=added)
        again = batch.execution(failed.id).restart(here=True)
        with pytest.raises(InvalidParameters, match="would change what identifies"):
            again.restart({"entity": "FR"})
        assert ran(again.restart({"size": 2}, here=True)) == "COMPLETED: post"
    assert seen == [("DE", [], 1), ("DE", [], 2)]


@only_sqlite
def test_a_launch_by_name_meets_the_earlier_instance(release, database_url):
    release(model(), OSError).run(DAY)
    job = release(model(DE))
    job.batch.repository.transact(partial(definitions.register, graphs={"job": job.graph}))

    with open_batch(database_url) as web:
        queued = web.launch("job", DAY).stop()
    assert ran(job.batch.execution(queued.id).restart(here=True)) == "COMPLETED: post"


@only_sqlite
@pytest.mark.parametrize(
    "around",
    [
        lambda job: job.batch.job("parent", JobStep("child", job)),
        lambda job: Pipeline(job.batch, "night", [job], params=model()),
    ],
    ids=["child", "member"],
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_child_or_member_goes_on_from_its_earlier_instance(release, around, by_hand):
    before, after = release(model(), OSError), release(model(DE))
    assert (before if by_hand else around(before)).run(DAY).status == "FAILED"

    assert around(after).run(DAY).status == "COMPLETED"
    assert [ran(each) for each in after.batch.executions("job")] == ["COMPLETED: post", "FAILED: load post!"]


@only_sqlite
@pytest.mark.parametrize("outcomes", [(), (OSError,)], ids=["completed", "failed"])
@pytest.mark.parametrize("spell", [lambda day: day, str, "sales_{:%Y%m%d}.csv".format], ids=["date", "text", "name"])
def test_a_default_that_is_todays_date_at_import_makes_a_new_instance_each_day(release, spell, outcomes):
    yesterday, today = spell(date.today() - timedelta(1)), spell(date.today())
    release(model(("on", type(today), yesterday)), *outcomes).run(DAY)
    job = release(model(("on", type(today), today)))

    assert ran(job.run(DAY)) == "COMPLETED: load post"
    with pytest.raises(AlreadyComplete):
        job.run(DAY)


@only_sqlite
def test_a_finished_instance_does_not_stand_for_every_day_once_such_a_default_is_added(release):
    release(model()).run(DAY)

    assert ran(release(model(("on", date, date.today()))).run(DAY)) == "COMPLETED: load post"


@only_sqlite
def test_a_changed_default_that_is_a_fixed_date_must_be_spelt_out(release):
    release(model(("since", date, date(2019, 1, 1)))).run(DAY)

    with pytest.raises(DefinitionChanged, match="Give since=2019-01-01"):
        release(model(("since", date, date(2020, 1, 1)))).run(DAY)


def test_an_instance_that_older_code_adds_during_a_deploy_is_met(release):
    before, after = release(model(DE)), release(model())
    before.run({"day": "2026-11-01"})
    after.run({"day": "2026-11-02"})
    before.run(DAY | {"entity": "FR"})

    with pytest.raises(DefinitionChanged, match="entity=FR"):
        after.run(DAY)


@only_sqlite
def test_a_renamed_parameter_does_not_repeat_the_work(release):
    release(model()).run(DAY)
    job = release(make_dataclass("Day", [("business_day", date)]))

    with pytest.raises(DefinitionChanged, match="day=2026-12-01"):
        job.run({"business_day": DAY["day"]})
    assert ran(job.run({"business_day": "2026-12-02"})) == "COMPLETED: load post"


@only_sqlite
def test_an_added_setting_from_a_default_factory_does_not_repeat_the_work(release):
    release(model()).run(DAY)

    with pytest.raises(AlreadyComplete):
        release(with_factory("entity", str, lambda: "DE")).run(DAY)
    for factory in (lambda: uuid4().hex, time.time):
        assert ran(release(with_factory("run", str | float, factory)).run(DAY)) == "COMPLETED: load post"
