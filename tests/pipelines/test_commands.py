"""`celery batch` on pipelines."""

import re
from pathlib import Path

import pytest

from batch_celery.pipelines import After, AnyOf, External, Member, Milestone
from tests.cli.conftest import cli  # noqa: F401
from tests.support.commands import Commands


@pytest.mark.slow
def test_run_takes_the_example_pipeline_on_a_worker_of_its_own(tmp_path, sqlite_url):
    with Commands("workers", tmp_path, BATCH_DATABASE_URL=sqlite_url) as celery:
        result = celery("run", "close_day", "day=2026-03-02", "payments=1000", "--workers", "2", "--json")
    assert result.code == 0, result
    states = {each["path"]: each["exit_state"] for each in result.json["members"][1:]}
    assert states == dict.fromkeys(["reconcile", "chase_breaks", "sign_off"], "COMPLETED")
    assert "sign_off: COMPLETED" in result.err
    [summary] = Path(tmp_path).glob("reconciliations/*/summary.txt")
    breaks = re.search(r"(\d+) breaks", summary.read_text())[1]
    assert f"the {breaks} breaks" in summary.with_name("letter.txt").read_text()


def test_show_says_what_each_member_waits_for(night, cli):  # noqa: F811
    a, b, c, x = night.jobs("ABCX")
    outside = External(x, same="day", within=6 * 3600)
    run = night.start(
        a,
        night.pipeline("Q", Member(b, after=After(a, states="SUCCESS"))),
        Member(c, after=outside),
        params={"day": "mon"},
    )
    lines = [" ".join(each.split()) for each in cli("show", run.id).out.splitlines()]
    assert f"A QUEUED {run.member('A').execution_id} Waits for a free slot on a worker." in lines
    assert "B WAITING Waits for A to end SUCCESS." in lines
    assert (
        "C WAITING Waits for a run of X with day=mon to finish, no more than 6:00:00 earlier; there is none yet."
        in lines
    )
    assert sum("for A to end" in each for each in lines) == 1
    assert cli("show", run.id, "--json").json["members"][3]["dependencies"][0]["required"] == "A"


def test_each_operator_command_acts_on_a_member(night, cli):  # noqa: F811
    a, b, c, d = night.jobs("ABCD")
    run = night.start(a, Member(b, after=a), Member(c, after=a), Member(d, after=a))
    night.end(run, "A", "FAILURE")
    assert "goes on as execution" in cli("rerun", run.id, "A").out
    for words in (
        ["suspend", "B"],
        ["ignore", "B", "A"],
        ["cancel", "C"],
        ["suspend", "D"],
        ["set-state", "D", "WARNING"],
    ):
        assert cli(words[0], run.id, *words[1:]).code == 0
    assert night.states(run) == {"A": "RUNNING", "B": "WAITING", "C": "CANCELLED", "D": "FINISHED"}
    assert "a resume at 2099-01-01 06:00:00 UTC" in cli("resume", run.id, "D", "--at", "2099-01-01T07:00+01:00").out
    assert cli("resume", run.id, "B", "--json").json["members"][2]["state"] == "RUNNING"
    refused = [
        ("cancel", run.id, "C"),
        ("cancel", run.id, "E"),
        ("cancel", run.id, ""),
        ("rerun", run.member("A").execution_id),
    ]
    assert [cli(*words).code for words in refused] == [4, 2, 2, 4]


def test_graph_draws_members_and_dependencies(night, cli):  # noqa: F811
    a, b, c, x = night.jobs("ABCX")
    gate = Milestone("end", after=AnyOf(a, After(b, states="SUCCESS")))
    night.pipeline("P", Member(a, submits=[c]), night.pipeline("Q", Member(b, after=External(x, same="day"))), gate)
    assert [each.strip() for each in cli("graph", "P").out.splitlines()] == [
        "flowchart TD",
        'subgraph n0 ["P"]',
        'n1["A"]',
        'n2["C"]',
        'n1 -.-|"submits"| n2',
        'subgraph n3 ["Q"]',
        'n4["B"]',
        "end",
        'n5(("end"))',
        "end",
        'x0[/"X, external, same day"/]',
        "x0 --> n4",
        'n1 -.->|"or"| n5',
        'n4 -.->|"or, end SUCCESS"| n5',
    ]
