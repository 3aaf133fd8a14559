"""What the pages and the metrics say. Flower has seen no event here, as after a restart."""

import html
import re
from datetime import timedelta

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Flow, Partitioned, Skip, Tasklet
from batch_celery.alerts.tables import deadlines
from batch_celery.items import CsvReader
from batch_celery.repository import schema
from batch_celery.repository.columns import now
from tests.conftest import open_batch
from tests.flower.app import discard, explode, load, prepare
from tests.flower.support import text_of
from tests.support.waiting import wait_until


def follow(site, path):
    """Every page, by way of the links to the next one."""
    while path:
        page = site.page(path)
        yield page
        path = (found := re.search(r'rel="next" href="([^"]+)"', page)) and html.unescape(found[1]).partition("#")[0]


def change(batch, *statements):
    with batch.repository.read() as connection:
        for statement in statements:
            connection.execute(statement)


def lose_an_attempt(unit_id):
    when = {"started_at": now(-60.0), "ended_at": now(-50.0)}
    return schema.attempts.insert().values(unit_id=unit_id, attempt=0, outcome="lost", reason="it went silent", **when)


def plan(names):
    return lambda ctx, grid_size: {str(name): {"name": name} for name in names}


def test_one_page_shows_the_slow_partition_and_the_failed_one(batch, serve):
    def work(ctx):
        if ctx.partition["name"] == 29:
            raise OSError("the share is not mounted")

    execution = batch.job("nightly", Flow(load, Partitioned(Tasklet("send", work), plan(range(30))), prepare)).run()
    slow = execution.steps["send"].partitions[25]
    long_ago = slow.ended_at - timedelta(seconds=90)
    stretch = schema.units.update().filter_by(id=slow.id).values(started_at=long_ago, claimed_at=long_ago)
    change(batch, stretch, lose_an_attempt(slow.id))
    site = serve(batch)
    page = site.page(f"/batch/executions/{execution.id}")
    text = text_of(page)

    assert "Read 10 Written 9 Skipped 1" in text
    assert re.search(r"send 29 of 30 done, 1 failed FAILED .*? 29 FAILED .*? 25 slow: [\d,.]+× median COMPLETED", text)  # noqa: RUF001
    assert "1 min 30 s" in text
    assert "All 30 partitions" in text
    assert text.count("OSError: the share is not mounted Traceback") == 1
    assert "send [25] lost attempt 0" in text
    assert '<span class="lost"' in page
    assert "item&nbsp;4 load processing ValueError: three is odd 3" in text
    assert re.findall(r'<g class="step (\w+)"', page) == ["COMPLETED", "FAILED", "idle"]


def test_a_restart_shows_what_ran_earlier_and_only_the_latest_has_buttons(sqlite_batch, serve, monkeypatch):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    job = sqlite_batch.job("nightly", Flow(load, explode))
    first, second = job.run(), job.run()
    site = serve(sqlite_batch)
    before, after = (text_of(site.page(f"/batch/executions/{each.id}")) for each in (first, second))
    assert f"Restarted as #{second.id} Read 10" in before
    assert f"Continues #{first.id} Restart… Abandon… Read 0 + 10 earlier" in after
    assert f"load COMPLETED in #{first.id}" in after
    refused = site.get(f"/batch/executions/{first.id}/abandon")
    assert refused.status == 409
    assert f"was restarted as execution {second.id}" in text_of(refused.text)
    refused = site.get(f"/batch/executions/{first.id}/restart")
    assert refused.status == 409
    assert f"was restarted as execution {second.id}" in text_of(refused.text)


def test_an_execution_says_what_it_waits_for(sqlite_batch, serve):
    execution = sqlite_batch.job("nightly", prepare).launch()
    site = serve(sqlite_batch)
    assert "no worker is running on this database" in site.page(f"/batch/executions/{execution.id}")
    assert "Waiting units 1" in text_of(site.page("/batch/nodes"))


def test_executions_are_filtered_and_paged(batch, serve, monkeypatch):
    monkeypatch.setattr("batch_celery.flower.guards.Page.page_size", 2)
    good, bad = batch.job("good & ready", prepare), batch.job("bad", explode)
    ids = [job.run(new=True).id for job in (good, bad, good, good, bad)] + [good.launch(new=True).id]
    site = serve(batch)

    def listed(query):
        return [[ids.index(int(n)) for n in re.findall(r'id="execution-(\d+)"', page)] for page in follow(site, query)]

    assert listed("/batch/executions") == [[5, 4], [3, 2], [1, 0]]
    assert listed("/batch/executions?job=good+%26+ready&status=completed") == [[3, 2], [0]]
    assert listed("/batch/executions?status=RUNNING") == [[5]]
    assert listed("/batch/executions?job=%00%27") == [[]]
    assert "All 2 Running 0 Completed 0 Stopped 0 Failed 2" in text_of(site.page("/batch/executions?job=bad"))


def test_every_partition_and_every_skip_is_reached_by_paging(batch, serve, monkeypatch):
    monkeypatch.setattr("batch_celery.flower.guards.Page.page_size", 3)
    execution = batch.job("nightly", Partitioned(load, plan(range(7)))).run()
    site, step = serve(batch), execution.steps["load"]
    pages = "".join(follow(site, f"/batch/executions/{execution.id}/steps/{step.id}"))
    assert sorted(map(int, re.findall(r'id="unit-(\d+)"', pages))) == [each.id for each in step.partitions]
    skips = re.findall(r'id="skip-(\d+)"', "".join(follow(site, f"/batch/executions/{execution.id}/skips")))
    assert len(skips) == len(set(skips)) == 7


def test_the_page_of_a_large_plan_costs_no_more_statements_or_rows_than_a_small_ones(sqlite_batch, serve):
    def stop_the_rest(ctx):
        sqlite_batch.executions(limit=1)[0].stop()

    def many(ctx, grid_size):
        return {str(number): {} for number in range(ctx.params["count"])}

    job = sqlite_batch.job("wide", Partitioned(Tasklet("part", stop_the_rest), many))
    small, large = job.run({"count": 30}), job.run({"count": 10_000})
    site, statements, costs = serve(sqlite_batch), [], []
    site.metrics()
    sa.event.listen(sqlite_batch.repository.main.engine, "before_cursor_execute", lambda *_: statements.append(1))
    for execution in (small, large):
        statements.clear()
        page = site.page(f"/batch/executions/{execution.id}")
        costs.append((len(statements), page.count("<tr")))
    assert costs[0] == costs[1]
    assert "All 10,000 partitions" in page


def test_users_text_stays_text_and_passwords_stay_hidden(sqlite_batch, serve):
    markup = "<i>'\"&{{1}}"

    def reject(item):
        raise ValueError(markup)

    step = Chunk(
        markup,
        reader=lambda ctx: [markup],
        resume="count",
        processor=reject,
        writer=discard,
        skip=Skip(ValueError, limit=9),
    )
    source = "postgresql://me:hunter2@db/shop"
    first = Partitioned(step, plan([markup, source]), aggregate=lambda ctx, partitions: markup)
    job = sqlite_batch.job(markup, Flow(first).on(first, {markup: explode}))
    execution = job.run({markup: markup, "message": markup, "source": source})
    assert execution.error.message == markup
    site, home = serve(sqlite_batch), f"/batch/executions/{execution.id}"
    for path in (
        "/batch",
        "/batch/executions?job=%3Ci%3E",
        home,
        f"{home}/skips",
        f"{home}/steps/{execution.steps[0].id}",
    ):
        page = site.page(path)
        assert html.escape(markup) in page
        assert "<i>" not in page
        assert "hunter2" not in page
    assert "postgresql://me:***@db/shop COMPLETED" in text_of(page)
    assert "<i>" not in site.get("/batch/executions?status=%3Ci%3E").text.lower()


def test_a_long_error_is_listed_by_its_start(sqlite_batch, serve):
    sqlite_batch.job("nightly", explode).run({"message": "no sums " * 50})
    assert f"ZeroDivisionError: {'no sums ' * 12}no s… " in text_of(serve(sqlite_batch).page("/batch"))


def test_a_bad_record_is_listed_with_its_place_once(sqlite_batch, serve, tmp_path):
    path = tmp_path / "day.csv"
    path.write_text("id\n1\n2,3\n")
    execution = sqlite_batch.job(
        "nightly", Chunk("load", CsvReader(path), discard, skip=Skip(ValueError, limit=1))
    ).run()
    text = text_of(serve(sqlite_batch).page(f"/batch/executions/{execution.id}/skips"))
    assert "line&nbsp;3 day.csv load reading BadRecord: " in text
    assert text.count("day.csv") == 1


def test_with_no_broker_flowers_broker_tab_leads_to_the_waiting_work(sqlite_batch, serve):
    response = serve(sqlite_batch, url_prefix="ops").get("/ops/broker")
    assert (response.status, response.headers["Location"]) == (302, "/ops/batch/nodes")


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/batch/executions?status=DONE", 400, "status must be one of RUNNING"),
        ("/batch/executions?before=-1", 400, "before must be a whole number"),
        ("/batch/executions?before=" + "9" * 30, 400, "before must be a whole number"),
        ("/batch/executions/77", 404, "77"),
        ("/batch/executions/" + "9" * 30, 404, ""),
        ("/batch/executions/1/steps/1", 404, "no partitioned step"),
    ],
)
def test_a_bad_address_gets_a_clear_refusal(sqlite_batch, serve, path, status, message):
    sqlite_batch.job("nightly", prepare).run()
    response = serve(sqlite_batch).get(path)
    assert response.status == status
    assert message in response.text


def test_metrics_count_each_item_once_and_survive_a_purge(batch, database_url, serve):
    job = batch.job("nightly", load)
    job.run(new=True)
    site = serve(batch)
    written = 'batch_items_total{job_name="nightly",outcome="written"}'
    assert site.metrics()[written] == 0

    change(batch, lose_an_attempt(job.run(new=True).steps["load"].id))
    with open_batch(database_url) as elsewhere:
        for name in ("tenant-1", "tenant-2"):
            elsewhere.job(name, prepare).launch()
    change(batch, schema.units.update().filter_by(job_name="tenant-2").values(created_at=now(-500.0)))
    metrics = site.metrics()
    assert metrics['batch_executions{job_name="nightly",status="COMPLETED"}'] == 2
    assert metrics['batch_executions{job_name="(other)",status="STARTING"}'] == 2
    assert metrics['batch_items_total{job_name="nightly",outcome="skipped"}'] == 1
    assert metrics['batch_takeovers_total{job_name="nightly"}'] == 1
    assert metrics["batch_waiting_units"] == 2
    assert 500 <= metrics["batch_oldest_waiting_seconds"] < 700
    assert not any("tenant" in name for name in metrics)
    assert metrics[written] == site.metrics()[written] == 9

    assert batch.purge(0) == 2
    assert site.metrics()[written] == 9
    assert "flower_events_total" in site.page("/metrics")


def test_metrics_tell_the_last_success_the_oldest_run_and_lateness(batch, serve):
    job, site = batch.job("nightly", prepare, deadline=3600), serve(batch)

    def figures():
        metrics = site.metrics()
        names = ("last_success_timestamp_seconds", "oldest_running_seconds", "late_runs", "overdue_seconds")
        return [metrics.get(f'batch_{name}{{job_name="nightly"}}') for name in names]

    assert figures() == [None, 0, 0, 0]
    job.run(new=True)
    success = pytest.approx(job.run(new=True).ended_at.timestamp(), abs=1e-3)
    batch.purge(0)
    stuck, _ = job.launch(new=True), job.launch(new=True)
    change(batch, schema.executions.update().filter_by(id=stuck.id).values(created_at=now(-5000.0)))
    change(batch, deadlines.update().filter_by(instance_id=stuck.record.instance_id).values(deadline_at=now(-1400.0)))
    assert figures() == [success, pytest.approx(5100, abs=101), 1, pytest.approx(1500, abs=101)]

    stuck.stop().abandon()
    assert figures() == [success, pytest.approx(100, abs=100), 1, 0]


def test_flower_outlasts_a_database_outage(postgres, postgres_url, serve):
    with open_batch(postgres_url) as batch:
        site = serve(batch)
        assert site.metrics()["batch_up"] == 1
        postgres.stop()
        refused = site.get("/batch")
        assert refused.status == 503
        assert "Cannot use the database" in refused.text
        assert site.metrics() == {"batch_up": 0}
        assert site.get("/tasks").status == 200
        postgres.start()
        wait_until(lambda: site.get("/batch").status == 200 and site.metrics()["batch_up"] == 1)
