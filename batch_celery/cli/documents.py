"""What `--json` writes. The output for people is made from the same documents."""

from collections.abc import Container
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, TypeAlias

from batch_celery.alerts import lateness
from batch_celery.api.execution import Execution
from batch_celery.cli.session import Session
from batch_celery.model.graph import Graph
from batch_celery.model.results import Counts
from batch_celery.model.step_executions import StepExecution
from batch_celery.model.text import redact, without_secrets
from batch_celery.pipelines import MemberExecution, PipelineExecution
from batch_celery.pipelines.store import memberships
from batch_celery.queries import lost_units, mishaps, remarks, summaries
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.summaries import Summary

Document: TypeAlias = dict[str, Any]

_TAKEOVERS = 10


def summary(record: ExecutionRecord) -> Document:
    return {
        "id": record.id,
        "job": record.job_name,
        "instance_id": record.instance_id,
        "number": record.number,
        "params": without_secrets(record.params),
        "created_at": record.created_at,
        **_outcome(record),
    }


def listed(found: Summary) -> Document:
    return summary(found.record) | {"skipped": found.skipped, "restarted_as": found.restart and found.restart._asdict()}


def execution(session: Session, found: Execution, *, partitions: bool = False) -> Document:
    """`counts` is what this execution did; `totals` includes the executions that it continues."""
    record, steps = found.refresh().record, found.steps
    names = {each.name for each in steps}
    latest = found.instance_steps if record.number > 1 else {}
    earlier = [each for name in latest if name not in names and (each := latest[name]).execution_id < record.id]
    pipeline = PipelineExecution.of(found)
    deadline = lateness.of_instance(found.batch.repository, record.instance_id)
    with found.batch.repository.read() as connection:
        takeover_count, takeovers = mishaps.takeovers(connection, record, _TAKEOVERS)
        pipelines = memberships.of_instance(connection, record.instance_id)
    lost = lost_units.ids(found.batch.repository) if record.status.is_running else set()
    return listed(summaries.summarise(found.batch.repository, [record])[0]) | {
        "member_of": [each._asdict() for each in pipelines],
        "takeover_count": takeover_count,
        "takeovers": [_placed(each._asdict()) for each in takeovers],
        "remarks": remarks.about(found.batch.repository, record, found.batch.jobs),
        "deadline": deadline and deadline.at,
        "late": deadline is not None and deadline.is_late,
        "members": pipeline and [member(each) for each in pipeline.members],
        "counts": _counts(sum((each.counts for each in steps), Counts())),
        "steps": [step(each, partitions=partitions, lost=lost) for each in steps],
        "earlier_steps": [step(each, partitions=partitions) for each in earlier],
        "restartable": found.graph["restartable"],
        "job_state": without_secrets(found.job_state),
        "listener_errors": [asdict(error) for error in found.listener_errors],
        "waiting_for": waiting_for(session, found) if record.status.is_running else [],
    }


def member(found: MemberExecution) -> Document:
    dependencies = [vars(each) for each in found.dependencies]
    return vars(found) | {"params": without_secrets(found.params), "dependencies": dependencies}


def graph(found: Graph) -> Document:
    """Without the defaults that are secret."""
    params = found["params"] and {
        name: spec | ({"default": without_secrets(spec["default"], name)} if "default" in spec else {})
        for name, spec in found["params"].items()
    }
    return {**found, "params": params}


def waiting_for(session: Session, found: Execution) -> list[str]:
    return with_app_name(session, (PipelineExecution.of(found) or found).waiting_for)


def with_app_name(session: Session, sentences: list[str]) -> list[str]:
    """Put the user's own `celery` command in place of the placeholder in these sentences."""
    return [redact(text).replace("celery -A APP worker", session.celery("worker")) for text in sentences]


def step(found: StepExecution, *, partitions: bool = False, lost: Container[int] = ()) -> Document:
    document = {
        "name": redact(found.partition) if found.partition else found.name,
        "kind": found.kind,
        "execution_id": found.execution_id,
        **_outcome(found),
        "lost": found.id in lost,
        "progress": found.progress,
        "seconds_left": None if found.time_left is None else round(found.time_left.total_seconds(), 3),
        "counts": _counts(found.counts),
        "totals": _counts(found.totals),
        "node": found.node_name,
        "attempt": found.attempt,
        "child_id": found.child_id,
        "partition_statuses": found.partition_statuses,
    }
    return document | ({"partitions": [step(each, lost=lost) for each in found.partitions]} if partitions else {})


def _outcome(found: ExecutionRecord | StepExecution) -> Document:
    until = found.ended_at or datetime.now(UTC)
    return {
        "status": found.status,
        "exit_code": found.exit_code,
        "started_at": found.started_at,
        "ended_at": found.ended_at,
        "seconds": found.started_at and max(0.0, round((until - found.started_at).total_seconds(), 3)),
        "error": found.error and _placed(asdict(found.error)),
    }


def _placed(event: Document) -> Document:
    """A partition's name may be a URL with a password."""
    return event | {"partition": without_secrets(event["partition"])}


def _counts(counts: Counts) -> dict[str, int]:
    return asdict(counts) | {"skipped": counts.skipped}
