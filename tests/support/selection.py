"""Which tests each command runs.

`make test-fast` runs those that use no server, no worker and no other `Process`. `make test-apps` runs those that set
up a whole app. `make test` leaves the latter out, to stay under fifteen minutes.
"""

from contextlib import contextmanager
from unittest import mock

import pytest

from tests.support.processes import Process

SLOW_FIXTURES = {"postgres", "mariadb", "redis_server", "rabbitmq", "browser", "workers"}
# A fixture that is parametrised asks for its server only as it runs, so its parameter has to tell.
SERVER_NAMES = {"postgres", "postgresql", "pgbouncer", "mysql", "mariadb", "redis", "rabbitmq"}
WHOLE_APPS = (
    *(f"tests/{folder}/" for folder in ("compose", "examples", "packaging", "smoke", "soak")),
    "tests/django/test_cases.py",
    "tests/django/test_new_project.py",
    "tests/flower/test_short_form.py",
    "tests/testing/test_plugin.py",
    "tests/testing/test_tutorial.py",
)


def is_whole_app(item):
    return item.nodeid.startswith(WHOLE_APPS) or "browser" in item.fixturenames


def is_slow(item):
    parameters = parameters_of(item).values()
    return not SLOW_FIXTURES.isdisjoint(item.fixturenames) or any(map(_names_a_server, parameters))


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _names_a_server(parameter):
    if isinstance(parameter, tuple | list):
        return any(map(_names_a_server, parameter))
    return isinstance(parameter, str) and parameter in SERVER_NAMES


@contextmanager
def keeping_fast(item):
    """Fail a fast test that starts a server, a worker or a command."""

    def refuse(self, command, *_, **__):
        words = " ".join(map(str, command))
        pytest.fail(f"This test is in `make test-fast`, but starts `{words:.200}`. Mark it with @pytest.mark.slow.")

    if item.get_closest_marker("slow"):
        yield
    else:
        with mock.patch.object(Process, "__init__", refuse):
            yield
