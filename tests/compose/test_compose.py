"""compose.yaml, read by Compose itself and run as local processes. No container is started."""

import base64
import json
import tomllib
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatch

import pytest
import sqlalchemy as sa

from tests.compose.stack import Stack, configuration, find_compose, instructions, volumes
from tests.conftest import installed
from tests.support.processes import ROOT
from tests.support.waiting import wait_until
from workers.close_day import close_day

pytestmark = pytest.mark.slow

FILES = {"broker": ["compose.yaml"], "database": ["compose.yaml", "compose.no-redis.yaml"]}


@pytest.fixture(scope="module")
def compose():
    return installed(find_compose)


@pytest.mark.parametrize("mode", FILES)
def test_the_configuration_is_safe_to_start_as_it_is(compose, mode):
    config = configuration(compose, FILES[mode], WORKERS="3")
    services = config["services"]

    assert services.keys() == {"postgres", "worker", "flower"} | ({"redis"} if mode == "broker" else set())
    assert ("redis" in json.dumps(services)) == (mode == "broker")
    assert all(service["healthcheck"]["test"] for service in services.values())
    assert [name for name, service in services.items() if "ports" in service] == ["flower"]
    for port in services["flower"]["ports"]:
        assert (port["host_ip"] if isinstance(port, dict) else port.partition(":")[0]) == "127.0.0.1"
    assert not any("UNAUTHENTICATED" in name for name in services["flower"]["environment"])
    assert volumes(services["postgres"])["/var/lib/postgresql/data"] in config["volumes"]
    assert "container_name" not in services["worker"], "--scale would refuse it"
    assert services["worker"]["deploy"]["replicas"] == 3, "or every later `up` would undo --scale"
    assert services["worker"]["stop_grace_period"] in ("2m", "2m0s")


def test_the_image_is_not_root_and_has_all_that_it_copies_and_installs():
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (install,) = (words for words in instructions("RUN") if words[0] == "pip")

    assert int(instructions("USER")[-1][0]) > 0
    for source in (source for words in instructions("COPY") for source in words[:-1]):
        assert (ROOT / source).exists() and any(fnmatch(source, pattern) for pattern in allowed)
    assert set(install[-1].rstrip("]").partition("[")[2].split(",")) <= extras.keys()


def fetch(stack, path, login="ops:secret"):
    headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
    request = urllib.request.Request(f"http://127.0.0.1:{stack.ports['flower']}{path}", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as response:
        return response.read().decode()


def database(stack):
    return sa.create_engine(sa.make_url(stack.postgres.url).set(database="batch"), poolclass=sa.NullPool).begin()


def miss_a_night(stack):
    """Leave the schedule as it would be if it had been paused just before the latest night."""
    now = datetime.now(UTC)
    night = max(close_day.schedules["default"].times(now - timedelta(days=10), now))
    with database(stack) as connection:
        pause = sa.text("UPDATE batch_cursor SET state = 'PAUSED', position = :before, next_due = NULL")
        assert connection.execute(pause, {"before": night - timedelta(seconds=1)}).rowcount == 1
    return night.date()


@pytest.mark.parametrize("mode", FILES)
def test_the_services_reconcile_on_schedule_and_survive_scaling_down(compose, mode, tmp_path):
    variables = {"POSTGRES_PASSWORD": "p@ss/w:rd#", "FLOWER_BASIC_AUTH": "ops:secret", "WORKER_SLOTS": "1"}
    with installed(Stack, configuration(compose, FILES[mode], **variables), tmp_path) as stack:
        assert not any(stack.container(name).is_healthy() for name in stack.services.keys() - {"worker"})
        stack.start_postgres()
        assert stack.container("postgres").is_healthy()
        if "redis" in stack.services:
            stack.container("redis").start().wait_until_healthy()
        first, second = (stack.container("worker", number).start() for number in (1, 2))
        flower = stack.container("flower").start()
        flower.wait_until_healthy("Visit me")
        first.wait_until_healthy("ready.")
        wait_until(lambda: "ready." in second.process.log(), what="the second worker")
        # The others' answers must not make a dead worker healthy. This waits out its time-out, so it runs meanwhile.
        dead_is_healthy = stack.cleanup.enter_context(ThreadPoolExecutor()).submit(
            stack.container("worker", 3).is_healthy
        )

        day = miss_a_night(stack)
        resumed = first.execute("celery", "-A", "workers", "batch", "schedules", "--resume", "close_day")
        assert "1 missed run will be made up" in resumed.stdout, resumed
        logs = {worker: worker.process.log for worker in (first, second)}
        leaving = wait_until(lambda: next((w for w in logs if "reconcile.generate" in logs[w]()), None), what="a step")
        assert leaving.stop() == 0
        staying = second if leaving is first else first
        wait_until(lambda: '{job_name="close_day",status="COMPLETED"} 1' in fetch(stack, "/metrics"), 120, "the job")

        execution = json.loads(staying.execute("celery", "-A", "workers", "batch", "show", "2", "--json").stdout)
        assert (execution["status"], execution["job_state"]["rejected_lines"]) == ("COMPLETED", 12)
        (report,) = staying.cwd.glob("reconciliations/*/breaks.csv")
        assert len(report.read_text().splitlines()) == 1 + execution["job_state"]["breaks"]
        assert report.with_name("summary.txt").read_text().startswith(f"{day}: booked")
        with database(stack) as connection:
            handlers = set(connection.scalars(sa.text("SELECT handler FROM batch_unit")))
        assert ("broker" in handlers) == (mode == "broker")
        assert "reconcile" in fetch(stack, "/batch/executions")
        assert "reconcile.balance" in wait_until(
            lambda: fetch(stack, "/api/tasks?taskname=reconcile.balance").strip("{}")
        )
        with pytest.raises(urllib.error.HTTPError, match="401"):
            fetch(stack, "/batch", login="ops:wrong")
        assert not dead_is_healthy.result()
