"""`history`, `--reason`, and times."""

import re
from zoneinfo import ZoneInfo

from batch_celery import Tasklet
from batch_celery.pipelines import Member, Pipeline
from tests.alerts.support import NOTHING, flaky
from tests.waiting.crank import Crank


def test_commands_record_who_and_why_and_show_times_in_the_apps_zone(cli, sqlite_batch, monkeypatch):
    monkeypatch.setenv("LOGNAME", "ops")
    monkeypatch.delenv("SUDO_USER", raising=False)
    sqlite_batch.app.conf.timezone = "Asia/Tokyo"
    sqlite_batch.job("close", Tasklet("post", lambda ctx: None), deadline=1e-3)
    assert cli("history", "close").out == "Nothing is recorded.\n"

    cli("run", "close", "--detach", "--reason", "by hand")
    cli("stop", 1, "--reason", "wrong\n\x1b[2Jrates")
    cli("restart", 1, "--detach")
    cli("stop", 2)
    cli("abandon", 2, "--reason", "done elsewhere")

    assert [
        (each["execution_id"], each["action"], each["by"], each["reason"]) for each in cli("history", 1, "--json").json
    ] == [
        (1, "launch", "ops", "by hand"),
        (1, "stop", "ops", "wrong\n\x1b[2Jrates"),
        (2, "restart", "ops", None),
        (2, "stop", "ops", None),
        (2, "abandon", "ops", "done elsewhere"),
    ]
    assert [each["action"] for each in cli("history", "close", "--limit", 2, "--json").json] == ["stop", "abandon"]
    first = sqlite_batch.execution(1)
    stopped, launched = (
        f"{each.astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M:%S} JST"
        for each in (first.history[1].at, first.created_at)
    )
    assert re.split(r"  +", cli("history", 2).out.splitlines()[2]) == [
        stopped,
        "1",
        "stop",
        "ops",
        r"wrong\n\x1b[2Jrates",
    ]
    assert launched in cli("list").out
    assert re.search(f"Launched:   {launched}\nDeadline:   .* JST, missed\n", cli("show", 1).out)
    assert [cli("history", which).code for which in (9, "clos", "9" * 30)] == [2, 2, 2]


def test_what_operators_do_to_a_pipeline_is_recorded(cli, sqlite_batch):
    sqlite_batch.app.conf.timezone = "Asia/Tokyo"
    load = sqlite_batch.job("load", flaky(2))
    post, mail = (Member(sqlite_batch.job(name, NOTHING), after=load) for name in ("post", "mail"))
    night, crank = Pipeline(sqlite_batch, "night", [load, post, mail]).launch(), Crank(sqlite_batch)
    crank.run()

    cli("suspend", night.id, "mail", "--reason", "not today")
    cli("resume", night.id, "mail", "--at", "2099-01-01T09:00")
    assert "a resume at 2099-01-01 09:00:00 JST" in night.member("mail").waiting_for
    assert cli("cancel", night.id, "nobody").code == 2
    night.cancel("mail", by="audit")
    night.ignore("post", "load")
    cli("rerun", night.id, "load")
    crank.run()
    night.set_state("load", "COMPLETED", reason="loaded by hand")
    crank.run()
    again = night.rerun("post", downstream=True, reason="new rates")

    assert [(each.action, each.detail, each.reason) for each in night.history if each.detail] == [
        ("suspend", "mail", "not today"),
        ("resume", "mail at 2099-01-01 09:00:00 JST", None),
        ("cancel", "mail", None),
        ("ignore", "post needing load", None),
        ("rerun", "load", None),
        ("set-state", "load to COMPLETED", "loaded by hand"),
        ("rerun", "post and downstream", "new rates"),
    ]
    assert [each.by for each in night.history if each.action == "cancel"] == ["audit"]
    assert [(each.action, each.reason) for each in again.history] == [("launch", "new rates"), ("rerun", "new rates")]
