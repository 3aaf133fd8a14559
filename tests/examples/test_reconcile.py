"""The reconciliation's results, against those that plain Python gets from its two inputs."""

import csv
import re
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.commands import Commands

RUN = ("run", "reconcile", "day=2026-03-02", "payments=5000", "--json")


def inputs(db, state):
    """The ledger and the readable lines of the statement, in cents, and the numbers of the other lines."""
    with db.connect() as connection:
        query = sa.text("SELECT reference, cents FROM reconcile_ledger WHERE run = :run")
        ledger = dict(connection.execute(query, {"run": state["run"]}).all())
    bank, unreadable = {}, []
    for number, line in enumerate(Path(state["folder"], "statement.csv").read_text().splitlines()[1:], start=2):
        if found := re.fullmatch(r"([\w-]+),2026-03-02,(\d+)\.(\d\d)", line):
            bank[found[1]] = int(found[2] + found[3])
        else:
            unreadable.append(number)
    return ledger, bank, unreadable


def test_every_break_is_found_and_the_totals_are_right(database_url, db, tmp_path, workers):
    with Commands("workers", tmp_path, BATCH_DATABASE_URL=database_url) as celery:
        workers.start("workers", env=celery.env, concurrency=2, wait=False)
        result = celery(*RUN)
        assert result.code == 0, result
        skips = celery("skips", result.json["id"], "--json").json

    state = result.json["job_state"]
    ledger, bank, unreadable = inputs(db, state)
    kinds = dict.fromkeys(ledger.keys() - bank, "unpaid") | dict.fromkeys(bank.keys() - ledger, "unknown")
    expected = [
        (key, kinds.get(key, "wrong amount"), ledger.get(key, 0), bank.get(key, 0))
        for key in sorted(ledger | bank)
        if ledger.get(key) != bank.get(key)
    ]
    with Path(state["folder"], "breaks.csv").open(newline="") as file:
        rows = list(csv.reader(file))[1:]

    assert (len(ledger), len(unreadable), state["rejected_lines"]) == (5000, 12, 12)
    assert {each[1] for each in expected} == {"unpaid", "unknown", "wrong amount"}
    assert [(key, kind, Decimal(ours) * 100, Decimal(theirs) * 100) for key, kind, ours, theirs in rows] == expected
    assert [skip["line"] for skip in skips] == unreadable
    assert Decimal(state["booked"]) * 100 == sum(ledger.values())
    assert Decimal(state["difference"]) * 100 == sum(ledger.values()) - sum(bank.values())
    assert state["breaks"] == len(expected)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_flow_depends_on_how_much_of_the_statement_is_unreadable(database_url, db, tmp_path, workers):
    with Commands("workers", tmp_path, BATCH_DATABASE_URL=database_url) as celery:
        workers.start("workers", env=celery.env, wait=False)
        clean, ruined = celery(*RUN, "damaged=0"), celery(*RUN, "damaged=101")

    assert (clean.code, ruined.code) == (0, 1)
    assert "note_rejects" not in [step["name"] for step in clean.json["steps"]]
    assert [step["name"] for step in ruined.json["steps"]][-2:] == ["load_statement", "alert"]
    assert ruined.json["error"]["type"] == "SkipLimitExceeded"
    assert inputs(db, clean.json["job_state"])[0] == inputs(db, ruined.json["job_state"])[0]
