import pytest
from celery.bin.base import CLIContext
from click.testing import CliRunner

from batch_celery.cli import batch as group
from tests.support.commands import Commands, Result


@pytest.fixture
def cli(sqlite_batch, tmp_path, monkeypatch):
    """Runs a command in this process, on the app of `sqlite_batch`. An uncaught error fails the test."""
    monkeypatch.chdir(tmp_path)

    def invoke(*words):
        context = CLIContext(sqlite_batch.app, no_color=False, workdir=None)
        runner = CliRunner()
        runner.mix_stderr = False  # Click 8.1 mixes the two streams otherwise.
        result = runner.invoke(group, list(map(str, words)), obj=context, catch_exceptions=False)
        return Result(result.exit_code, result.stdout, result.stderr)

    return invoke


@pytest.fixture
def shop(tmp_path, sqlite_url):
    """Runs commands as processes, on the same database as `sqlite_batch`."""
    with Commands("tests.cli.shop", tmp_path, BATCH_DATABASE_URL=sqlite_url) as commands:
        yield commands
