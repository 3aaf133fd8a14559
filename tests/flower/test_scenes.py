"""In a browser, pages say what is true and actions do what they say. The scenes share one Flower and one database."""

from datetime import timedelta

from batch_celery import Flow, Partitioned, Tasklet
from batch_celery.pipelines import External, Member, Pipeline, submit
from batch_celery.repository import schema
from tests.conftest import open_batch
from tests.flower.app import explode, prepare
from tests.flower.test_jobs import deploy
from tests.flower.test_pages import change, lose_an_attempt, plan
from tests.flower.test_pipelines import latest, spying
from tests.flower.visitor import Visitor
from tests.waiting.crank import Crank

SCENES = []
scene = SCENES.append


def completes(execution):
    """A check inside a step fails its job."""
    assert execution.status == "COMPLETED", execution.error


@scene
def a_restart_runs_a_step_that_only_the_workers_have(visitor, batch):
    audited, last = [], Tasklet("last", lambda ctx: 1 / len(audited) and None)
    failed = batch.job("pay", Flow(prepare, last)).run()
    with open_batch(batch.app.conf.batch_database_url) as workers:
        workers.job("pay", Flow(prepare, Tasklet("audit", audited.append), last))
        deploy(workers)
        visitor.open(f"/batch/executions/{failed.id}/restart")
        visitor.submit()
        visitor.sees("audit", "#flow")
        Crank(workers).run()
    visitor.sees("COMPLETED", "#status")
    assert len(audited) == 1


@scene
def parents_of_a_running_job_are_running_and_the_rest_wait_for_a_slot(visitor, batch):
    def look():
        if len(batch.executions("child", status="STARTING")) == 2:
            visitor.open(latest(batch, "nested"))
            seen.append(visitor.text("#members"))

    seen, child = [], spying(batch, "child", look)
    scan = batch.job("scan", Tasklet("scan", lambda ctx: [submit(child, {"n": n}) for n in range(3)] and None))
    completes(Pipeline(batch, "nested", [Pipeline(batch, "inner", [Member(scan, submits=[child])])]).run())
    assert "inner pipeline RUNNING inner/scan RUNNING" in seen[0]
    assert "COMPLETED" not in seen[0]
    assert seen[0].count("Waits for a free slot") == 2


@scene
def an_external_run_is_named_as_soon_as_it_is_launched(visitor, batch):
    def look():
        visitor.open(latest(batch, "billing"))
        visitor.sees(f"execution {old.id}, ended too early", "#member-bill")
        launched = rates.launch(new=True)
        visitor.sees(f"rates (execution {launched.id}) to finish", "#member-bill")
        visitor.click(f'#member-bill a[href$="/executions/{launched.id}"]')
        visitor.sees(f"rates #{launched.id}", "h1")
        batch.executions("billing")[0].stop()

    rates = batch.job("rates", prepare)
    old, fresh = rates.run(), External(rates, within=timedelta(microseconds=1))
    Pipeline(batch, "billing", [Member(batch.job("bill", prepare), after=fresh), spying(batch, "spy", look)]).run()
    completes(batch.executions("spy")[0])


@scene
def abandoning_a_member_warns_and_then_its_dependent_can_be_freed(visitor, batch):
    load = batch.job("load", explode)
    run = Pipeline(batch, "night", [load, Member(batch.job("report", prepare), after=load)]).run()
    visitor.open(f"/batch/executions/{run.member('load').execution_id}/abandon")
    visitor.sees("cancels the member load of pipeline night")
    visitor.submit(_confirmed=True)
    visitor.sees("ABANDONED", "#status")
    visitor.open(f"/batch/executions/{run.id}")
    visitor.sees("Ignore a dependency… Cancel…", "#troubled")
    assert "restart" not in visitor.text().lower()


@scene
def a_takeover_and_the_errors_count_partitions_that_are_not_listed(visitor, batch):
    def work(ctx):
        if ctx.partition["name"]:
            raise OSError(f"share {ctx.partition['name']} is not mounted")

    execution = batch.job("shares", Partitioned(Tasklet("send", work), plan(range(22)))).run()
    short = execution.steps["send"].partitions[0].id
    change(batch, lose_an_attempt(short), schema.units.update().filter_by(id=short).values(node_name="web-2"))
    visitor.open(f"/batch/executions/{execution.id}")
    visitor.sees("web-2 took over", "#takeovers")
    visitor.sees("1 more failed partition", "#errors")


@scene
def a_stop_says_what_it_waits_for_and_that_it_came_too_late(visitor, batch):
    def stop_it():
        visitor.open(f"{latest(batch, 'long')}/stop")
        visitor.submit()
        visitor.sees("The stop waits for step 'look'", "#obstacles")

    completes(spying(batch, "long", stop_it).run())
    visitor.sees("came too late", "#remarks")


def test_the_scenes(sqlite_batch, serve, browser, open_api):
    visitor = Visitor(browser, serve(sqlite_batch).url)
    for each in SCENES:
        each(visitor, sqlite_batch)
    browser.get("about:blank")
