import pytest

from tests.cli.test_own_worker import finish, midway
from tests.flows.scripted import step


def test_restarting_twice_names_the_newer_execution(sqlite_batch, cli):
    sqlite_batch.job("job", step("a", OSError, OSError)).run().restart(here=True)

    result = cli("restart", 1, "--detach", "--json")

    assert (result.code, result.json["error"]["execution_id"]) == (4, 2)
    assert "already restarted" in result.json["error"]["message"]


@pytest.mark.slow
def test_the_command_that_a_changed_file_advises_goes_on(shop):
    (source := shop.folder / "in.csv").write_text("id\n1\n")
    assert shop("run", "post", "--workers", 1).code == 1
    source.write_text("id\n2\n")
    (shop.folder / "finish").touch()

    assert (
        "batch restart 2 --accept-changed-files"
        in shop("restart", 1, "--workers", 1, "--json").json["error"]["message"]
    )
    assert shop("restart", 2, "--accept-changed-files", "--workers", 1).code == 0


@pytest.mark.slow
def test_a_restart_whose_worker_died_is_finished_by_the_same_command(shop, sqlite_batch):
    assert shop("run", "hold", "--detach").code == 0
    sqlite_batch.execution(1).stop()
    midway(shop, *(words := ("restart", 1, "--workers", 1))).kill()

    assert finish(shop, words).json["id"] == 3
