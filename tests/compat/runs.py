"""Which tests run on which versions."""

import sys
from dataclasses import dataclass, field

from tests.compat.bounds import EXTRAS, newest, newest_python, oldest, oldest_python
from tests.compat.environment import Environment


@dataclass(frozen=True)
class Run:
    environment: Environment
    tests: list[str]
    variables: dict[str, str] = field(default_factory=dict)


_CELERY = ("celery", "kombu", "billiard")
_UTILITIES = ("alembic", "click", "cronsim", "pydantic", "rich")
_ALL = (*_CELERY, "sqlalchemy", *_UTILITIES, "django", "flower", "pyarrow")
_OLDEST = [*oldest(*_ALL, "psycopg2-binary", "mysqlclient"), *EXTRAS["redis"]]
_NEWEST = [*newest(*_ALL, "psycopg", "pymysql"), *EXTRAS["redis"]]

# What is most likely to differ between versions: Celery's internals, a kill on each database, and a deploy.
_LIGHT = [
    "tests/dispatch/test_contract.py",
    "tests/cli/test_own_worker.py::test_ctrl_c_stops_at_a_commit_and_the_same_command_goes_on",
    "tests/cluster/test_kills.py::test_a_killed_pool_process_is_taken_over_from_the_checkpoint",
    "tests/cluster/test_shutdown.py::test_a_rolling_deploy_fails_no_chunk_step[prefork-postgresql-redis]",
    "tests/cluster/test_shutdown.py::test_a_soft_shutdown_hands_over_a_tasklet_that_watches_stopping",
    "tests/cluster/test_shutdown.py::test_work_that_a_shutdown_cuts_off_is_lost_at_once_and_not_stopped",
    "tests/dispatch/test_continuation.py::test_a_later_step_keeps_its_own_time_limit",
]
_SQL = ["tests/items/test_orm_tables.py", "tests/launching/test_callers_transaction.py"]
_FULL = [
    "tests/django",
    "tests/dispatch",
    "tests/cluster/test_kills.py",
    "tests/cluster/test_shutdown.py",
    "tests/cluster/test_limits_and_stops.py::test_a_steps_own_time_limit_fails_it_and_is_no_takeover",
    "tests/cluster/test_limits_and_stops.py::test_long_steps_yield_before_the_apps_time_limit",
    "tests/cluster/test_outages.py::test_jobs_survive_a_restart_of_rabbitmq",
    "tests/launching/test_workers.py",
    "tests/alerts",
    "tests/limits",
    "tests/schedules",
    "tests/waiting/test_workers.py",
    "tests/calls/test_workers.py",
    "tests/cli/test_commands.py",
    "tests/cli/test_own_worker.py",
    "tests/flower/test_hook.py",
    "tests/items/test_arrow.py",
    *_SQL,
]
_LARGE_BILLING = {"BILLING_ROWS": "50000"}
_COMPILED_DRIVERS = {"BILLING_DRIVERS": "psycopg2,mysqlclient"}


def _between(name, python, libraries, tests):
    """Its Celery has the newest Kombu and Billiard that it allows."""
    return Run(
        Environment(name, python, [*libraries, *newest("kombu", "billiard", *_UTILITIES), *EXTRAS["redis"]]), tests
    )


_RUNS = [
    Run(Environment("oldest", oldest_python(), _OLDEST), _FULL, _LARGE_BILLING | _COMPILED_DRIVERS),
    Run(Environment("newest", newest_python(), _NEWEST), _FULL, {"BILLING_DRIVERS": "pymysql"}),
    _between(
        "celery-5.4",
        "3.11",
        ["sqlalchemy==2.0.*", *oldest("celery"), *newest("psycopg2-binary", "mysqlclient")],
        _LIGHT,
    ),
    _between(
        "celery-5.5", "3.12", ["celery>=5.5,<5.6", "sqlalchemy==2.0.*", *oldest("psycopg", "pymysql")], _LIGHT + _SQL
    ),
    _between(
        "celery-5.6", "3.13", ["celery>=5.6,<5.7", "sqlalchemy==2.1.0", *newest("psycopg", "pymysql")], _LIGHT + _SQL
    ),
]
DEFAULT = [run.environment.name for run in _RUNS]
# For .ci/run, which has only one Python.
_SHORT = Run(Environment("short", sys.executable, _OLDEST), _LIGHT + _SQL, _COMPILED_DRIVERS)
RUNS = {run.environment.name: run for run in (*_RUNS, _SHORT)}
