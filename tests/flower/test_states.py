"""What an execution's page and the Nodes page say is true."""

import asyncio
import re
from datetime import timedelta

import sqlalchemy as sa
from celery.events.state import State

from batch_celery import ForEach, Partitioned, Rate, Tasklet, Wait
from batch_celery.flower.lost_tasks import end_lost_tasks
from batch_celery.repository import schema
from batch_celery.repository.columns import now
from tests.cli.conftest import cli  # noqa: F401
from tests.flower.app import load
from tests.flower.support import flower_process, text_of
from tests.flower.test_overview import add_node, section
from tests.flower.test_pages import change, lose_an_attempt, plan
from tests.flower.visitor import Visitor
from tests.support.waiting import wait_until
from tests.waiting.crank import Crank

units = schema.units


def running_on(node, *conditions, **values):
    claim = {"phase": "running", "status": "STARTED", "attempt": 1, "node_id": node, "node_name": node, "pid": 1}
    times = {"started_at": now(-90.0), "claimed_at": now(-90.0), "offer_at": now(), "ended_at": None}
    return units.update().where(*conditions).values({**claim, **times, **values})


def test_takeovers_and_errors_count_every_partition(batch, serve):
    def work(ctx):
        if ctx.partition["name"] >= 5:
            raise OSError(f"share {ctx.partition['name']} is not mounted")

    execution = batch.job("nightly", Partitioned(Tasklet("send", work), plan(range(30)))).run()
    step = execution.steps["send"]
    short = step.partitions[2]
    lost = {"outcome": "lost", "reason": "it was killed", "started_at": now(-90.0), "ended_at": now(-5.0)}
    change(
        batch,
        schema.attempts.insert().values(unit_id=short.id, attempt=1, node_name="web-1", **lost),
        units.update().filter_by(id=short.id).values(attempt=2, node_name="web-2", started_at=now(-90.0)),
    )
    site = serve(batch)
    page = site.page(f"/batch/executions/{execution.id}")
    assert f'id="unit-{short.id}"' not in page
    assert re.search(r"send \[2\] lost attempt 1 on web-1 .* killed. web-2 took over", section(page, "takeovers"))
    assert "5 more failed partitions are not listed" in section(page, "errors")
    partitions = f"/batch/executions/{execution.id}/steps/{step.id}"
    assert section(site.page(f"{partitions}?status=failed"), "errors").count("is not mounted Traceback") == 25
    text = text_of(site.page(f"{partitions}?status=completed&search=2"))
    assert "1 partitions match" in text and "2 COMPLETED web-2" in text and "slow:" not in text


def test_the_work_of_a_dead_worker_is_lost_and_neither_busy_nor_slow(sqlite_batch, serve, cli):  # noqa: F811
    batch = sqlite_batch
    execution = batch.job("nightly", Partitioned(load, plan("ab"), max_parallel=1)).launch()
    Crank(batch).run()
    last = execution.steps["load"].partitions[1]
    add_node(batch, "web-1", busy=1)
    add_node(batch, "web-2", busy=1, slots=2, status="DRAINING")
    change(
        batch,
        running_on("web-1", units.c.id == last.id, progress=0.5, timed_progress=0.5, timed_seconds=90.0),
        units.update().filter_by(kind="partitioned").values(phase="waiting", status="STARTED", ended_at=None),
        schema.executions.update().values(status="STARTED", ended_at=None),
    )
    site, home = serve(batch), f"/batch/executions/{execution.id}"
    text = text_of(site.page(home))
    assert "load: about 1 min 30 s left" in text and "× median STARTED web-1" in text  # noqa: RUF001
    assert "Busy slots 2 of 3" in text_of(site.page("/batch/nodes"))

    with batch.repository.connect_live() as connection:
        connection.execute(schema.nodes.update().filter_by(id="web-1").values(heartbeat_at=now(-80.0)))
    text = text_of(site.page(home))
    assert "b LOST web-1" in text and "slow:" not in text and " left" not in text
    assert re.search("b +LOST", cli("show", execution.id, "--partitions").out)
    text = text_of(site.page("/batch/nodes"))
    assert "Busy slots 1 of 2" in text and "UNREACHABLE 0 of 1" in text
    assert "belongs to web-1, which has been silent" in section(site.page("/batch"), "unattended")


def test_a_browser_sees_the_last_worker_die_and_another_take_over(sqlite_batch, sqlite_url, workers, browser, tmp_path):
    def start():
        return workers.start("tests.flower.app", env=env, args=["-E"], forked=True)

    def state():
        return site.json("/api/tasks").get(task_id, {}).get("state")

    env = {"BATCH_DATABASE_URL": sqlite_url}
    with flower_process(tmp_path, env) as site:
        first, visitor = start(), Visitor(browser, site.url)
        wait_until(lambda: site.json("/api/workers?status=1").get(first.name), what="a heartbeat")
        execution = sqlite_batch.launch("trickle")
        home = f"/batch/executions/{execution.id}"
        visitor.open(home)
        visitor.sees("count: about", ".batch-time-left")
        task_id = execution.steps["count"].task_id
        wait_until(lambda: state() == "STARTED")
        first.kill()
        visitor.sees("count LOST", "#timeline")
        assert visitor.text(".batch-time-left") == ""
        visitor.open("/batch/nodes")
        visitor.sees("UNREACHABLE 0 of 1")
        visitor.sees("Any live worker will recover it", "#waiting")
        wait_until(lambda: state() == "FAILURE")
        visitor.open("/tasks")
        visitor.sees("FAILURE", "#tasks-table")

        second = start()
        visitor.open(home)
        visitor.sees(f"{second.name} took over", "#takeovers")
        browser.get("about:blank")


def test_the_task_of_an_attempt_that_was_taken_over_has_failed_and_its_worker_stays_dead(batch):
    execution, state = batch.job("nightly", load).run(), State()
    change(batch, lose_an_attempt(execution.steps[0].id).values(task_id="lost"))
    for task_id in ("lost", "other"):
        event = {"uuid": task_id, "hostname": "web-1", "timestamp": 1.0, "local_received": 1.0, "clock": 1}
        state.event({"type": "task-started", "args": f"(execution={execution.id})", **event})
    asyncio.run(end_lost_tasks(batch, state))
    assert (state.tasks["lost"].state, state.tasks["other"].state) == ("FAILURE", "STARTED")
    assert not state.workers["web-1"].alive


def test_a_stop_says_what_it_waits_for_and_that_it_came_too_late(sqlite_batch, serve):
    def long(ctx):
        execution = sqlite_batch.executions()[0].stop(by="ops", reason="wrong day")
        seen.append(text_of(site.page(f"/batch/executions/{execution.id}")))

    site, seen = serve(sqlite_batch), []
    execution = sqlite_batch.job("nightly", Tasklet("long", long)).run()
    assert re.search("STOPPING .* The stop waits for step &#x27;long&#x27; on .* checks ctx.stopping", seen[0])
    page = site.page(f"/batch/executions/{execution.id}")
    assert re.search("COMPLETED .* The stop by ops at .* came too late", text_of(page))
    assert f"stop #{execution.id} ops wrong day" in section(page, "history")


def test_counts_agree_on_a_page_while_chunks_are_committed(sqlite_batch, serve):
    def commit_a_chunk(*_):
        with sqlite_batch.repository.main.engine.connect() as connection:
            counted = "UPDATE batch_unit SET read_count = read_count + 1 WHERE kind = 'chunk'"
            connection.connection.cursor().execute(counted)

    plain = sqlite_batch.job("plain", load).run()
    wide = [sqlite_batch.job(f"wide{n}", Partitioned(load, plan(range(n)))).run() for n in (2, 21)]
    site = serve(sqlite_batch)
    sa.event.listen(sqlite_batch.repository.main.engine, "before_cursor_execute", commit_a_chunk)
    for execution in (plain, *wide):
        text = text_of(site.page(f"/batch/executions/{execution.id}"))
        assert re.search(r"Read ([\d,]+) Written", text)[1] == re.search(r"100% ([\d,]+)", text)[1]
        step = execution.steps["load"]
        assert step.counts == step.totals


def test_a_run_in_its_own_process_has_one_busy_slot_and_says_what_holds_it_back(sqlite_batch, serve):
    def look(*_):
        execution = sqlite_batch.executions()[0]
        seen.append(text_of(site.page(f"/batch/executions/{execution.id}")) + text_of(site.page("/batch/nodes")))
        loads.append(sqlite_batch.nodes()[0].load)

    site, seen, loads = serve(sqlite_batch), [], []
    sqlite_batch.job("wide", Partitioned(Tasklet("part", look), plan("abc"), max_parallel=2)).run()
    assert loads == [1, 1, 1] and "ACTIVE 1 of 1" in seen[0]
    assert "has max_parallel=2, so 1 of its partitions waits for its turn" in seen[0]
    assert "b QUEUED c QUEUED" in seen[0]

    charge = ForEach("charge", lambda ctx: [1], look, key=str, resume="count", rate=Rate("psp", 100))
    sqlite_batch.job("billing", charge).run()
    assert "calls no faster than Rate(&#x27;psp&#x27;, 100, per=1) allows" in seen[-1]


def test_a_sleeping_step_is_waiting_and_every_time_is_in_the_apps_zone(sqlite_batch, serve):
    sqlite_batch.app.conf.timezone = "Asia/Tokyo"
    sqlite_batch.settings.__dict__["timezone"] = sqlite_batch.app.timezone
    step = Tasklet("poll", lambda ctx: Wait(timedelta(hours=1), reason="the bank is closed"))
    execution = sqlite_batch.job("nightly", step, deadline=60).launch()
    Crank(sqlite_batch).run()
    page = serve(sqlite_batch).page(f"/batch/executions/{execution.id}")
    assert "JST: the bank is closed." in page and "UTC" not in page
    assert "poll WAITING" in section(page, "timeline") and "poll WAITING" in section(page, "flow")
