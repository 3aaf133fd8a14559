"""The plugin as a user meets it: in a project and a pytest run of its own."""

import shutil
import socket
from pathlib import Path

import psutil
import pytest

from tests.support import pages
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PYTEST = ["pytest", "-p", "no:celery", "-p", "no:docker_tools", "-W", "error::pytest.PytestWarning"]


@pytest.fixture
def run_pytest(tmp_path, tmp_path_factory):
    base = tmp_path_factory.mktemp("inner")
    return lambda *words, env=None: pages.run([*PYTEST, f"--basetemp={base}", *words], tmp_path, env)


@pytest.fixture
def production():
    """A port that stands for all of a user's real servers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


def test_the_documented_tests_pass(tmp_path, run_pytest):
    pages.write_files_of("testing.md", tmp_path)
    # Should the sandbox ever leak, it must not be to a server that this machine really has.
    app = tmp_path / "shop.py"
    app.write_text(app.read_text().replace("localhost", "shop.invalid"))

    code, output = run_pytest("test_shop.py", "--override-ini=usefixtures=batch_sandbox")

    assert code == 0 and "4 passed" in output, output


def test_a_users_suite_passes_and_touches_none_of_their_servers(tmp_path, run_pytest, production, postgres_url):
    shutil.copy(HERE / "bank.py", tmp_path)
    shutil.copy(HERE / "bank_suite.py", tmp_path / "test_bank.py")
    env = {"PRODUCTION": "{}:{}".format(*production.getsockname()), "TEST_DATABASE": postgres_url}

    code, output = run_pytest(env=env | {"BATCH_MODE": "broker"})

    assert code == 0 and " passed" in output, output
    with pytest.raises(BlockingIOError):
        production.accept()
    assert not list(tmp_path.glob("*.sqlite3"))


def test_a_suite_that_does_not_ask_for_the_plugin_gets_nothing_of_it(tmp_path, run_pytest):
    (tmp_path / "test_plain.py").write_text("import sys\ndef test(): assert 'batch_celery' not in sys.modules")

    code, output = run_pytest()

    assert code == 0, output


def test_failures_explain_themselves_and_a_killed_run_leaves_no_process(tmp_path, run_pytest):
    (tmp_path / "shop.py").write_text(
        "import celery, batch_celery\napp = celery.Celery('shop', broker='batch://')\nbatch_celery.Batch(app)"
    )
    (tmp_path / "test_faults.py").write_text("""
import pytest
pytest_plugins = ["batch_celery.testing"]

def test_no_app(batch_sandbox): ...

@pytest.mark.parametrize("batch_app", ["shop"])
def test_fails(batch_worker):
    assert False
""")
    (tmp_path / "killed.py").write_text("""
import os, pathlib
from batch_celery.testing import LocalProcess
print(LocalProcess(["sleep", 100], pathlib.Path("sleep.log")).pid, flush=True)
os.kill(os.getpid(), 9)
""")

    _, output = run_pytest()
    _, pid = pages.run(["killed"], tmp_path)

    assert "Name your Celery app in conftest.py" in output
    assert "Log of test-1@localhost" in output and "test-1@localhost ready." in output
    wait_until(lambda: has_ended(int(pid)), what="the orphan to be killed")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
