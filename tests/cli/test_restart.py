from tests.flows.scripted import step


def test_restarting_twice_names_the_newer_execution(sqlite_batch, cli):
    sqlite_batch.job("job", step("a", OSError, OSError)).run().restart(here=True)

    result = cli("restart", 1, "--detach", "--json")

    assert (result.code, result.json["error"]["execution_id"]) == (4, 2)
    assert "already restarted" in result.json["error"]["message"]
