"""The commands that need no worker."""

import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest

from batch_celery import Decider, Flow, NotIdentifying, Split, Tasklet, end, fail, stop

MARKUP = "[bold]:smile:[/nothing]\x1b[2J\x9b\u202e"
SHOWN = r"[bold]:smile:[/nothing]\x1b[2J\x9b\u202e"


@dataclass
class Nightly:
    day: date
    note: Annotated[str, NotIdentifying] = ""


def step(name):
    return Tasklet(name, lambda ctx: None)


def pay(ctx):
    try:
        raise ConnectionResetError("the bank hung up")
    except OSError as error:
        raise RuntimeError(f"cannot pay {ctx.params.note}") from error


@pytest.fixture
def nightly(sqlite_batch):
    return sqlite_batch.job("nightly", Flow(step("prepare"), Tasklet("pay", pay)), params=Nightly)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "nighty"], "Did you mean 'nightly'?"),
        (["run", "nightly"], "'day' is missing"),
        (["run", "nightly", "day=monday"], "day='monday'"),
        (["run", "nightly", "dai=2026-01-02"], "Did you mean 'day'?"),
        (["run", "nightly", "day", "2026-01-02"], "KEY=VALUE"),
        (["run", "nightly", "day=2026-01-02", "day=2026-01-03"], "given twice"),
        (["run", "nightly", "day:=[1"], "is not JSON"),
        (["run", "nightly", "--workers", "0"], "--workers"),
        (["run", "nightly", "--workers", "1", "--detach"], "--detach"),
        (["show", "7"], "7"),
        (["show", "9" * 30], "9" * 30),
        (["show", "last"], "'last'"),
        (["restart", "7"], "7"),
        (["stop", "7"], "7"),
        (["abandon", "7"], "7"),
        (["skips", "7"], "7"),
        (["list", "nighty"], "Did you mean 'nightly'?"),
        (["graph", "nighty"], "Did you mean 'nightly'?"),
        (["purge", "--older-than", "30"], "such as 30d"),
        (["purge", "--older-than", "1d", "--job", "nighty"], "Did you mean 'nightly'?"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(cli, nightly, words, message):
    plain, as_json = cli(*words), cli(*words, "--json")

    assert (plain.code, plain.out, as_json.code) == (2, "", 2)
    assert message in plain.err
    assert message in as_json.json["error"]["message"]
    assert nightly.batch.executions() == []


def test_a_database_that_cannot_be_opened_is_named(cli, nightly, tmp_path):
    nightly.batch.app.conf.batch_database_url = f"sqlite:///{tmp_path}/absent/batch.db"

    result = cli("run", "nightly", "day=2026-01-02", "--json")

    assert result.code in (1, 2)
    assert "absent" in result.json["error"]["message"]


def test_an_execution_is_launched_refused_stopped_restarted_abandoned_and_purged(cli, nightly):
    run = ("run", "nightly", "day=2026-01-02", "--detach")
    launched = cli(*run)
    assert launched.code == 0
    assert "no worker is running" in launched.out
    refused = cli(*run, "--json")
    assert (refused.code, refused.json["error"]["execution_id"]) == (4, 1)
    assert cli("abandon", 1).code == 4

    assert cli("stop", 1, "--wait", "--json").json["status"] == "STOPPED"
    assert cli("stop", 1).code == 4
    restarted = cli("restart", 1, "note=again", "--detach", "--json").json
    assert (restarted["id"], restarted["params"]) == (2, {"day": "2026-01-02", "note": "again"})
    assert "has ended STOPPED" in cli("stop", 2).out
    assert cli("abandon", 2, "--json").json["status"] == "ABANDONED"

    assert cli("purge", "--older-than", "1d", "--json").json["executions"] == 0
    assert cli("purge", "--older-than", "0s", "--dry-run").out == "Would delete 2 executions.\n"
    assert [each["id"] for each in cli("list", "--json").json] == [2, 1]
    assert [each["id"] for each in cli("list", "nightly", "--status", "stopped", "--json").json] == [1]
    assert cli("purge", "--older-than", "0s").out == "Deleted 2 executions.\n"
    assert "--new" in cli(*run).err
    assert cli(*run, "--new").code == 0


def test_a_parameter_is_text_unless_it_is_given_as_json(cli, sqlite_batch):
    sqlite_batch.job("free", step("only"))

    result = cli("run", "free", "zip=007", "sum=a=b", "ids:=[1, 2]", "--detach", "--json")

    assert result.json["params"] == {"zip": "007", "sum": "a=b", "ids": [1, 2]}


def test_show_gives_the_root_cause_and_keeps_text_as_text(cli, nightly):
    nightly.run({"day": "2026-01-02", "note": MARKUP})

    shown = cli("show", 1).out

    assert f"Step 'pay' failed: RuntimeError: cannot pay {SHOWN}" in shown
    assert "Root cause: ConnectionResetError: the bank hung up" in shown
    assert f"note={SHOWN}" in shown
    assert "in pay" not in shown
    assert "in pay" in cli("show", 1, "--traceback").out
    error = cli("show", 1, "--json").json["error"]
    assert (error["message"], error["root_cause"]) == (f"cannot pay {MARKUP}", "ConnectionResetError: the bank hung up")


def test_show_of_a_restart_has_the_steps_that_it_passed_over(cli, nightly):
    nightly.run({"day": "2026-01-02"}).restart(here=True)

    document = cli("show", 2, "--json").json

    assert [each["name"] for each in document["earlier_steps"]] == ["prepare"]
    assert [each["name"] for each in document["steps"]] == ["pay"]


@pytest.mark.usefixtures("first_use")
def test_jobs_nodes_and_migrate_report_both_ways(cli, nightly):
    assert cli("migrate", "--json").json["previous_revision"] is None
    assert "up to date" in cli("migrate").out
    assert "day=DATE [note=]" in cli("jobs").out
    assert cli("jobs", "--json").json[0]["steps"] == ["prepare", "pay"]
    assert "No worker" in cli("nodes").out

    seen = []
    nightly.batch.job("look", Tasklet("look", lambda ctx: seen.extend([cli("nodes"), cli("nodes", "--json")]))).run()
    assert "ACTIVE" in seen[0].out
    assert [(node["slots"], node["is_worker"]) for node in seen[1].json] == [(1, False)]


def test_the_graph_has_every_transition_and_no_name_is_taken_for_syntax(cli, sqlite_batch):
    first, choose = step("end"), Decider("choose", lambda ctx: "A")
    routes = {"A": Split(step('a"]<b>'), step("b_2")), "B": stop(restart_at=first), "C": end(), "D": fail()}
    sqlite_batch.job("drawn", Flow(first, choose).on(choose, routes))

    lines = [line.strip() for line in cli("graph", "drawn").out.splitlines()]

    assert lines[:7] == [
        "flowchart TD",
        'n1["end"]',
        'n2{"choose"}',
        'subgraph n3 ["split"]',
        'n4["a#34;#93;#60;b#62;"]',
        'n5["b_2"]',
        "end",
    ]
    assert {"n1 --> n2", 'n2 -->|"A"| n3', 'start(("start")) --> n1'} <= set(lines)
    assert sum(line.startswith("n2 -->") for line in lines) == 4
    assert sum(line.endswith('-.->|"restart"| n1') for line in lines) == 1


def test_other_celery_commands_do_not_pay_for_this_one():
    check = "import sys, batch_celery.cli; print([m for m in ('sqlalchemy', 'rich', 'pydantic') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"
