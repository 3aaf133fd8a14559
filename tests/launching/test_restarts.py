"""Which execution a restart goes on from, and with whose version of the job."""

import pytest

from batch_celery import AlreadyComplete, AlreadyRunning, Flow, LaunchRefused
from batch_celery.engine.definitions import registered
from tests.flows.scripted import ran, step
from tests.flows.sites import open_site
from tests.support.waiting import wait_until


def test_an_execution_that_was_restarted_is_refused_and_names_the_newer_one(batch):
    first = batch.job("job", step("a", OSError, OSError)).run()

    def refuses(error, newer):
        with pytest.raises(error, match=f"{first.id} was already restarted.* as execution {newer.id}") as refusal:
            first.restart()
        assert refusal.value.execution_id == batch.executions()[0].id == newer.id

    refuses(LaunchRefused, second := first.restart(here=True))
    refuses(AlreadyRunning, third := second.restart())
    refuses(AlreadyComplete, third.stop().restart(here=True))


@pytest.mark.slow
def test_a_restart_follows_the_workers_flow_unless_it_runs_here(request):
    def deploy(steps):
        worker = site.workers.start("tests.launching.release_app", env=site.env | {"STEPS": steps}, forked=True)
        wait_until(lambda: steps.split() == list((registered(site.batch.repository, "job") or old.graph)["steps"]))
        return worker

    def retire(worker):
        worker.terminate()
        worker.wait()

    with open_site(request, "postgresql") as site:
        old = site.batch.job("job", Flow(step("load"), step("post", *[OSError] * 5)))
        failed = [old.run({"n": n}) for n in range(5)]
        worker = deploy("load verify post")

        assert ran(failed[0].restart().wait(60)) == "COMPLETED: verify post"
        assert ran(old.launch({"n": 1}).wait(60)) == "COMPLETED: verify post"
        assert ran(failed[2].restart(here=True)) == "COMPLETED: post"

        retire(worker)
        queued = failed[3].restart()
        assert [each.name for each in queued.steps] == ["verify"]

        deploy("load post")
        retire(deploy("load trial post"))
        assert ran(failed[4].restart().wait(60)) == "COMPLETED: post"


@pytest.mark.slow
def test_a_first_launch_from_code_that_the_workers_have_left_behind_follows_their_flow(request):
    def deploy(steps):
        worker = site.workers.start("tests.launching.release_app", env=site.env | {"STEPS": steps}, forked=True)
        wait_until(lambda: steps.split() == list((registered(site.batch.repository, "job") or {"steps": ()})["steps"]))
        return worker

    with open_site(request, "postgresql") as site:
        old = site.batch.job("job", Flow(step("load"), step("post")))
        worker = deploy("load post")
        assert ran(old.launch({"n": 1}).wait(60)) == "COMPLETED: load post"
        worker.terminate()
        worker.wait()
        deploy("load verify post")

        assert ran(old.launch({"n": 2}).wait(60)) == "COMPLETED: load verify post"
