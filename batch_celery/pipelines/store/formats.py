"""Turns members, dependencies and notices into rows and back.

Each table has columns for what queries filter by, and JSON in `details` for the rest. The keys and the values that are
left out are those that version 0.1.0 stored. They must not follow a renaming or a new default in the records.
"""

from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import Any, TypeVar, cast, get_args

from batch_celery.model import codec
from batch_celery.model.status import Status
from batch_celery.model.stored import VERSION_KEY, Format, Key, RecordFormat
from batch_celery.pipelines.definition.plan import Kind, MemberKind
from batch_celery.pipelines.rules.notices import ChangedNotice, Notice, StatusNotice, SubmitNotice
from batch_celery.pipelines.rules.records import (
    ROOT_ID,
    Activity,
    Children,
    DependencyRecord,
    DependencyState,
    MemberParams,
    MemberRecord,
    MemberState,
    OwnWork,
    Ranking,
    Receipt,
    RootRecord,
    Submission,
    Submissions,
    Suspension,
    TriggerHistory,
    Waits,
)

Row = Mapping[str, Any]
E = TypeVar("E", bound=StrEnum)


def _member_part(keys: Mapping[str, Key]) -> RecordFormat:
    """The parts of a member share one flat JSON object, and so one version."""
    return RecordFormat("pipeline member", keys=keys)


_MEMBER = _member_part(
    {
        "key": Key("key", ""),
        "kind": Key("kind", "job"),
        "line": Key("ancestor_ids", []),
        "suspended": Key("suspended", None),
        "cancelling": Key("cancelling", False),
        "replaced": Key("replaced", False),
        "error": Key("error", None),
        "note": Key("note", None),
        "activities": Key("activities", []),
        "dropped_children": Key("dropped", []),
    }
)
_PARAMS = _member_part({"params": Key("values", {}), "given": Key("submitted", {}), "typed": Key("converted", {})})
_OWN = _member_part(
    {
        "own_state": Key("state", None),
        "own_extras": Key("extra_states", []),
        "own_final_at": Key("final_at", None),
        "runs": Key("runs", 0),
        "last_status": Key("last_status", None),
        "afresh": Key("needs_new_instance", False),
    }
)
_CHILDREN = _member_part(
    {
        "children": Key("total", 0),
        "open_children": Key("open", 0),
        "cancelled": Key("cancelled", 0),
        "child_states": Key("states", {}),
        "child_extras": Key("extra_states", []),
    }
)
_WAITS = _member_part(
    {
        "passed": Key("passed", False),
        "waits_outside": Key("only_external", False),
        "tally": Key("internal_counts", {}),
        "externals": Key("external_ids", []),
        "ignores": Key("ignored", []),
        "subtree_ignores": Key("ignored_in_subtree", []),
        "waivers": Key("ignore_count", 0),
        "repeated_needs": Key("repeated_ids", []),
    }
)
_RANKING = _member_part(
    {"states": Key("profile_spec", None), "warnings": Key("warnings", []), "contributes": Key("given_to_parent", None)}
)
_TRIGGERS = _member_part({"fired": Key("fired", {}), "reported": Key("last_ended", None)})
_SUBMISSIONS = _member_part({"staged": Key("staged", []), "unsent": Key("unsent", [])})
_ROOT = _member_part(
    {
        "member_count": Key("member_count", 0),
        "need_count": Key("dependency_count", 0),
        "census": Key("activity_counts", {}),
        "reruns_due": Key("reruns_due", {}),
        "resumes_due": Key("resumes_due", {}),
    }
)

MEMBER_KEYS = frozenset({VERSION_KEY}).union(
    *(part.keys for part in (_MEMBER, _PARAMS, _OWN, _CHILDREN, _WAITS, _RANKING, _TRIGGERS, _SUBMISSIONS, _ROOT))
)
"""The keys that a member's `details` can have at its top level."""

_DEPENDENCY = RecordFormat(
    "pipeline dependency",
    keys={
        "position": Key("position", 0),
        "external": Key("external", False),
        "fixed": Key("fixed", False),
        "found": Key("found", None),
        "found_execution_id": Key("found_execution_id", None),
        "found_pipeline_id": Key("found_pipeline_id", None),
        "found_member_id": Key("found_member_id", None),
        "same": Key("same", {}),
        "reason": Key("reason", None),
    },
)
_SUBMISSION = RecordFormat(
    "pipeline submission",
    keys={
        "key": Key("key"),
        "tag": Key("tag"),
        "params": Key("params"),
        "receipt": Key("receipt", None),
        "error": Key("error", None),
    },
)

# The kinds of notice. The details of a SUBMIT also have the keys of its submission.
STATUS, CHANGED, SUBMIT = "status", "changed", "submit"
_NOTICE = Format("pipeline notice")
_NOTICES = {
    STATUS: RecordFormat(
        _NOTICE.what,
        keys={
            "execution_id": Key("execution_id"),
            "status": Key("status"),
            "exit_code": Key("exit_code"),
            "lost": Key("lost"),
        },
    ),
    CHANGED: RecordFormat(_NOTICE.what, keys={}),
    SUBMIT: RecordFormat(_NOTICE.what, keys={"parent": Key("parent_id"), "staged": Key("staged")}),
}


def dump_member(member: MemberRecord) -> dict[str, Any]:
    details = (
        _MEMBER.dump(member)
        | _PARAMS.dump(member.params)
        | _OWN.dump(member.own)
        | _CHILDREN.dump(member.children)
        | _WAITS.dump(member.waits)
        | _RANKING.dump(member.ranking)
        | _TRIGGERS.dump(member.triggers)
        | _SUBMISSIONS.dump(member.submissions)
    )
    for name in _SUBMISSIONS.keys.keys() & details.keys():
        details[name] = [_SUBMISSION.dump(each) for each in details[name]]
    if isinstance(member, RootRecord):
        details |= _ROOT.dump(member)
    return {
        "id": member.id,
        "parent_id": member.parent_id,
        "name": member.name,
        "definition": member.definition,
        "path": member.path,
        "path_key": member.path_key,
        "state": member.state.value,
        "exit_state": member.exit_state,
        "instance_id": member.instance_id,
        "execution_id": member.execution_id,
        "created_at": member.created_at,
        "closed_at": member.closed_at,
        "details": codec.dumps(details),
    }


def load_member(row: Row) -> MemberRecord:
    details, is_root = codec.loads(row["details"]), row["id"] == ROOT_ID
    values = _MEMBER.load(details) | (_ROOT.load(details) if is_root else {})
    values["activities"] = [_choose(_MEMBER, each, Activity) for each in values["activities"]]
    submissions = {name: list(map(_load_submission, each)) for name, each in _SUBMISSIONS.load(details).items()}
    member = (RootRecord if is_root else MemberRecord)(
        id=row["id"],
        name=row["name"],
        definition=row["definition"],
        path=row["path"],
        created_at=row["created_at"],
        state=_choose(_MEMBER, row["state"], MemberState),
        exit_state=row["exit_state"],
        instance_id=row["instance_id"],
        execution_id=row["execution_id"],
        closed_at=row["closed_at"],
        params=MemberParams(**_PARAMS.load(details)),
        own=OwnWork(**_OWN.load(details)),
        children=Children(**_CHILDREN.load(details)),
        waits=Waits(**_WAITS.load(details)),
        ranking=Ranking(**_RANKING.load(details)),
        triggers=TriggerHistory(**_TRIGGERS.load(details)),
        submissions=Submissions(**submissions),
        **values,
    )
    _check_tags(member)
    return member


def dump_dependency(dependency: DependencyRecord) -> dict[str, Any]:
    return {
        "id": dependency.id,
        "member_id": dependency.member_id,
        "target": dependency.target,
        "required_id": dependency.required_id,
        "state": dependency.state.value,
        "details": codec.dumps(_DEPENDENCY.dump(dependency)),
    }


def load_dependency(row: Row) -> DependencyRecord:
    return DependencyRecord(
        id=row["id"],
        member_id=row["member_id"],
        target=row["target"],
        required_id=row["required_id"],
        state=_choose(_DEPENDENCY, row["state"], DependencyState),
        **_DEPENDENCY.load(codec.loads(row["details"])),
    )


def dump_notice(notice: Notice) -> dict[str, Any]:
    kind = {StatusNotice: STATUS, ChangedNotice: CHANGED, SubmitNotice: SUBMIT}[type(notice)]
    details = _NOTICES[kind].dump(notice)
    if isinstance(notice, SubmitNotice):
        details |= _SUBMISSION.dump(notice.submission)
    return {"kind": kind, "name": notice.name, "instance_id": notice.instance_id, "details": codec.dumps(details)}


def load_notice(row: Row) -> Notice:
    kind, name, instance_id, details = row["kind"], row["name"], row["instance_id"], codec.loads(row["details"])
    values = _NOTICE.choose(kind, _NOTICES).load(details)
    if kind == STATUS:
        _choose(_NOTICE, values["status"], Status)
        return StatusNotice(name, instance_id, **values)
    if kind == SUBMIT:
        return SubmitNotice(name, instance_id, submission=_load_submission(details), **values)
    return ChangedNotice(name, instance_id)


def _load_submission(stored: Mapping[str, Any]) -> Submission:
    values = _SUBMISSION.load(stored)
    if values["receipt"] is not None:
        instance_id, claim_id, number = values["receipt"]
        values["receipt"] = Receipt(instance_id=instance_id, claim_id=claim_id, number=number)
    return Submission(**values)


def _check_tags(member: MemberRecord) -> None:
    """Refuse the unknown among the tags that a member keeps as plain text."""
    _MEMBER.choose(member.kind, dict.fromkeys(get_args(MemberKind)))
    if member.suspended is not None:
        _MEMBER.choose(member.suspended, dict.fromkeys(get_args(Suspension)))
    if member.own.last_status is not None:
        _choose(_MEMBER, member.own.last_status, Status)
    for state in member.waits.internal_counts:
        _choose(_MEMBER, state, DependencyState)
    for spec in member.ranking.profile_spec or ():
        _MEMBER.choose(spec["kind"], dict.fromkeys(get_args(Kind)))
    for activity in member.activity_counts if isinstance(member, RootRecord) else ():
        _choose(_MEMBER, activity, Activity)


def _choose(stored_as: Format, tag: object, choices: type[E]) -> E:
    return cast(E, stored_as.choose(tag, _by_value(choices)))


@cache
def _by_value(choices: type[StrEnum]) -> dict[str, StrEnum]:
    return {each.value: each for each in choices}
