"""The JSON that pipelines store. A change to a text here needs a new version of its format."""

import json
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from batch_celery.errors import SchemaMismatch
from batch_celery.pipelines import After, External, Member, Profile, Rerun, State, submit
from batch_celery.pipelines.definition.plan import plan_of
from batch_celery.pipelines.rules.records import Receipt, Submission
from batch_celery.pipelines.store import formats, tables
from batch_celery.repository.schema import units

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
STORED_NOON = {"$type": "datetime", "value": "2026-03-02T12:00:00+00:00"}
FLAGS = {"codes": [], "unreachable": False, "batch_default": False, "dependency_default": False}
PROFILE = [{"name": "OK", "kind": "final", **FLAGS}]
STAGED = {"key": "A/B", "tag": "x", "params": {"n": 1}}

# Each stored key of a member, with a value and the attribute that has it once loaded.
MEMBER = {
    "key": ("A", "key"),
    "kind": ("pipeline", "kind"),
    "line": ([7], "ancestor_ids"),
    "suspended": ("alone", "suspended"),
    "cancelling": (True, "cancelling"),
    "replaced": (True, "replaced"),
    "error": ("broke", "error"),
    "note": ("noted", "note"),
    "activities": (["busy", "running", "suspended", "pending", "outside", "stuck"], "activities"),
    "dropped_children": (["A/B[x]"], "dropped"),
    "params": ({"a": 1}, "params.values"),
    "given": ({"b": 2}, "params.submitted"),
    "typed": ({"c": 3}, "params.converted"),
    "own_state": ("OK", "own.state"),
    "own_extras": (["W"], "own.extra_states"),
    "own_final_at": (NOON, "own.final_at"),
    "runs": (2, "own.runs"),
    "last_status": ("STOPPED", "own.last_status"),
    "afresh": (True, "own.needs_new_instance"),
    "children": (3, "children.total"),
    "open_children": (2, "children.open"),
    "cancelled": (1, "children.cancelled"),
    "child_states": ({"OK": 1}, "children.states"),
    "child_extras": (["W"], "children.extra_states"),
    "passed": (True, "waits.passed"),
    "waits_outside": (True, "waits.only_external"),
    "tally": ({"OPEN": 1}, "waits.internal_counts"),
    "externals": ([1], "waits.external_ids"),
    "ignores": ([2], "waits.ignored"),
    "subtree_ignores": ([3], "waits.ignored_in_subtree"),
    "waivers": (4, "waits.ignore_count"),
    "repeated_needs": ([5], "waits.repeated_ids"),
    "states": (PROFILE, "ranking.profile_spec"),
    "warnings": (["W"], "ranking.warnings"),
    "contributes": ("OK", "ranking.given_to_parent"),
    "fired": ({"0": 1}, "triggers.fired"),
    "reported": ("OK", "triggers.last_ended"),
    "member_count": (5, "member_count"),
    "need_count": (6, "dependency_count"),
    "census": ({"busy": 1}, "activity_counts"),
    "reruns_due": ({"1": NOON}, "reruns_due"),
    "resumes_due": ({"2": NOON}, "resumes_due"),
}


def text(details):
    return json.dumps(details, separators=(",", ":"), default=lambda noon: STORED_NOON)


def member_row(details, state="WAITING"):
    row = {"id": 0, "name": "P", "definition": "P", "path": "", "state": state, "created_at": NOON}
    return row | dict.fromkeys(["exit_state", "instance_id", "execution_id", "closed_at"]) | {"details": text(details)}


def dependency_row(details, state="OPEN"):
    return {"id": 1, "member_id": 2, "target": "A", "required_id": 3, "state": state, "details": text(details)}


def notice_row(kind, details):
    return {"kind": kind, "name": "A", "instance_id": 5, "details": text(details)}


def attributes(record, prefix=""):
    found = {}
    for name in (each.name for each in fields(record)):
        value = getattr(record, name)
        found |= attributes(value, f"{name}.") if is_dataclass(value) else {prefix + name: value}
    return found


def stored(night, column):
    with night.batch.repository.read() as connection:
        return list(connection.scalars(sa.select(column).order_by(column.table.c.id)))


def overwrite(night, table, *conditions, **values):
    with night.batch.repository.main.transaction() as connection:
        assert connection.execute(table.update().where(*conditions).values(values)).rowcount


@pytest.mark.parametrize("key", MEMBER)
def test_a_members_key_without_a_version_loads_into_one_attribute_and_is_stored_again(key):
    value, attribute = MEMBER[key]
    member = formats.load_member(member_row({key: value}))
    assert attributes(member) == attributes(formats.load_member(member_row({}))) | {attribute: value}
    assert formats.dump_member(member)["details"] == text({"v": 1, key: value})


def test_what_a_member_leaves_out_is_empty_and_every_attribute_is_stored():
    found = attributes(formats.load_member(member_row({})))
    columns = member_row({}).keys() - {"details"}
    assert {name: value for name, value in found.items() if value and name not in columns} == {"kind": "job"}
    submissions = {"submissions.staged", "submissions.unsent"}
    assert found.keys() == columns | {attribute for _, attribute in MEMBER.values()} | submissions


def test_staged_and_unsent_submissions():
    staged, unsent = [STAGED, STAGED | {"receipt": [5, "9.1", 2]}], [STAGED | {"error": "no"}]
    member = formats.load_member(member_row({"staged": staged, "unsent": unsent}))
    plain = ("A/B", "x", {"n": 1})
    assert member.submissions.staged == [Submission(*plain), Submission(*plain, Receipt(5, "9.1", 2))]
    assert member.submissions.unsent == [Submission(*plain, error="no")]
    staged, unsent = ([{"v": 1} | each for each in part] for part in (staged, unsent))
    assert formats.dump_member(member)["details"] == text({"v": 1, "staged": staged, "unsent": unsent})


def test_a_dependency():
    details = {"position": 1, "external": True, "fixed": True, "found": "A (execution 4)", "found_execution_id": 4}
    details |= {"found_pipeline_id": 5, "found_member_id": 6, "same": {"day": "Monday"}, "reason": "it ended OK"}
    dependency = formats.load_dependency(dependency_row(details))
    assert (
        attributes(dependency) == {"id": 1, "member_id": 2, "target": "A", "required_id": 3, "state": "OPEN"} | details
    )
    assert formats.dump_dependency(dependency) == dependency_row({"v": 1} | details)
    bare = attributes(formats.load_dependency(dependency_row({})))
    assert not any(bare[name] for name in details)


@pytest.mark.parametrize(
    ("kind", "details", "values"),
    [
        ("changed", {}, ()),
        ("status", {"execution_id": 4, "status": "FAILED", "exit_code": "X", "lost": True}, (4, "FAILED", "X", True)),
        ("submit", {"parent": 1, "staged": False, **STAGED}, (1, Submission("A/B", "x", {"n": 1}), False)),
    ],
)
def test_a_notice(kind, details, values):
    notice = formats.load_notice(notice_row(kind, details))
    assert notice == ("A", 5, *values)
    assert formats.dump_notice(notice) == notice_row(kind, {"v": 1} | details)


def test_the_rows_of_a_run(night):
    a, b = night.jobs("AB")
    run = night.start(Member(a, submits=[b]), profile=None)
    assert stored(night, tables.members.c.details) == [
        '{"v":1,"kind":"pipeline","children":1,"open_children":1,"passed":true,"member_count":2,'
        '"census":{"busy":1,"running":1}}',
        '{"v":1,"key":"A","line":[0],"activities":["busy","running"],"runs":1,"passed":true}',
    ]
    execution_id = run.member("A").execution_id
    night.work(execution_id, action=lambda ctx: submit(b, {"n": 1}))
    assert stored(night, tables.notices.c.details) == [
        '{"v":1,"parent":1,"staged":false,"key":"A/B","tag":"n=1","params":{"n":1}}',
        f'{{"v":1,"execution_id":{execution_id},"status":"COMPLETED","exit_code":"SUCCESS","lost":false}}',
    ]


@pytest.fixture
def graph(night):
    member = Member(night.job("A"), name="v", after=After("B", unresolved="defer"), triggers=[Rerun(limit=2)])
    pipeline = night.pipeline("P", member, profile=Profile(State("OK")))
    return json.loads(json.dumps(pipeline.graph))


def test_the_plan(graph):
    dependency = {"name": "B", "target": "B", "select": "all_reachable", "states": [], "conditions": []}
    dependency |= {"wait": "all_final", "search": "internal", "unresolved": "defer"}
    dependency |= {"same": [], "within": None, "profile": None}
    trigger = {"child": None, "at": "ended", "on": [], "when": False, "limit": 2, "delay": 0.0, "then": None}
    usual = {"profile": PROFILE, "any": False, "needs": [], "children": [], "submits": [], "triggers": []}
    usual |= {"ignore": [], "translate": {}, "new": False, "shared": False}
    plan = {
        "": usual | {"name": "P", "definition": "P", "kind": "pipeline", "children": ["v"]},
        "v": usual | {"name": "v", "definition": "A", "kind": "job", "needs": [dependency], "triggers": [trigger]},
    }
    assert graph["steps"]["pipeline"]["details"] == {"v": 2, "members": plan}
    assert plan_of(graph) == plan
    # Version 1 has no version key, so a member may have that name.
    graph["steps"]["pipeline"]["details"] = plan
    assert plan_of(graph) == plan


@pytest.mark.parametrize("tag", ["pipeline", "final", "ended", "all_reachable", "all_final", "internal", "defer"])
def test_an_unknown_tag_in_a_plan_is_refused(graph, tag):
    step = graph["steps"]["pipeline"]
    step["details"] = json.loads(json.dumps(step["details"]).replace(f'"{tag}"', '"new"'))
    with pytest.raises(SchemaMismatch, match=f"pipeline plan has the tag 'new', .* knows only .*{tag}"):
        plan_of(graph)


def test_a_plan_of_a_later_version_is_refused(graph):
    graph["steps"]["pipeline"]["details"]["v"] = 3
    with pytest.raises(SchemaMismatch, match="pipeline plan has the format version 3"):
        plan_of(graph)


@pytest.mark.parametrize(
    ("load", "row", "message"),
    [
        (formats.load_member, member_row({"v": 2}), "member has the format version 2"),
        (formats.load_member, member_row({}, "new"), "member has the tag 'new'"),
        (formats.load_member, member_row({"kind": "new"}), "member has the tag 'new'"),
        (formats.load_member, member_row({"suspended": "new"}), "member has the tag 'new'"),
        (formats.load_member, member_row({"last_status": "new"}), "member has the tag 'new'"),
        (formats.load_member, member_row({"activities": ["new"]}), "member has the tag 'new'"),
        (formats.load_member, member_row({"census": {"new": 1}}), "member has the tag 'new'"),
        (formats.load_member, member_row({"tally": {"new": 1}}), "member has the tag 'new'"),
        (formats.load_member, member_row({"states": [PROFILE[0] | {"kind": "new"}]}), "member has the tag 'new'"),
        (formats.load_member, member_row({"staged": [STAGED | {"v": 2}]}), "submission has the format version 2"),
        (formats.load_member, member_row({"unsent": [{"key": "A"}]}), "submission lacks the key 'tag'"),
        (formats.load_dependency, dependency_row({"v": 2}), "dependency has the format version 2"),
        (formats.load_dependency, dependency_row({}, "new"), "dependency has the tag 'new'"),
        (formats.load_notice, notice_row("changed", {"v": 2}), "notice has the format version 2"),
        (formats.load_notice, notice_row("new", {}), "notice has the tag 'new'"),
        (formats.load_notice, notice_row("status", {}), "notice lacks the key 'execution_id'"),
        (
            formats.load_notice,
            notice_row("status", {"execution_id": 4, "status": "new", "exit_code": "X", "lost": False}),
            "notice has the tag 'new'",
        ),
    ],
)
def test_an_unknown_version_or_tag_in_a_row_is_refused(load, row, message):
    with pytest.raises(SchemaMismatch, match=f"A stored pipeline {message}"):
        load(row)


@pytest.mark.parametrize(
    ("table", "column", "conditions"), [(tables.notices, "kind", ()), (units, "stage", (units.c.phase == "ready",))]
)
def test_an_evaluation_that_meets_an_unknown_tag_fails_the_pipeline_and_keeps_the_notice(
    night, table, column, conditions
):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    night.work(run.member("A").execution_id)
    overwrite(night, table, *conditions, **{column: "new"})
    night.settle()
    assert (run.status, run.error.type) == ("FAILED", "SchemaMismatch")
    assert "has the tag 'new'" in run.error.message
    assert len(stored(night, tables.notices.c.kind)) == 1
    assert night.batch.executions("B") == []


def test_a_parameter_with_the_name_of_a_stored_key_hides_no_external_run(night):
    a, b = night.jobs("AB")
    other = night.start(a, name="Other")
    night.end(other, "A")
    run = night.start(Member(b, after=External(a)), params={"v": "north"})
    assert night.running(run) == {"B"}
