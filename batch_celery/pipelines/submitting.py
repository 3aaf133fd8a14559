"""`submit`: adding a child to the member that the running step belongs to."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import sqlalchemy as sa

from batch_celery.api.job import Job
from batch_celery.db.step_connections import library_sql
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import InvalidAction
from batch_celery.model import codec, limits
from batch_celery.pipelines.coordinator import dry_run
from batch_celery.pipelines.coordinator.call_cache import CallCache
from batch_celery.pipelines.coordinator.sql_environment import SqlEnvironment
from batch_celery.pipelines.definition.compiler import contents_of
from batch_celery.pipelines.definition.members import Member
from batch_celery.pipelines.definition.plan import Plan, subtree
from batch_celery.pipelines.pipeline import Pipeline
from batch_celery.pipelines.rules import submissions
from batch_celery.pipelines.rules.changes import Changes
from batch_celery.pipelines.rules.notices import SubmitNotice
from batch_celery.pipelines.rules.records import Receipt, Submission
from batch_celery.pipelines.store import execution_rows, inbox, member_rows, notifying, plans, step_units
from batch_celery.pipelines.store.stored_run import StoredRunState
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.context import claim_of, current_step

_TAG_LENGTH = 100


def submit(child: Job | Member, params: Mapping[str, Any] | None = None, *, tag: str | None = None) -> None:
    """Add one of the children that the member lists in `submits`. It takes effect when the step next commits.

    From a step with `database=`, it takes effect when the job has ended in a final state, if the step committed it.
    Repeating a submission does nothing. `tag` tells children apart, and is made from `params` by default.
    """
    claim, job = claim_of(current_step()), cast(Job, child.job if isinstance(child, Member) else child)
    if not isinstance(job, Job) or not isinstance(params, Mapping | None):
        raise InvalidAction(f"submit takes a job or a member, and a dict, but got {child!r:.80} and {params!r:.80}.")
    values = codec.loads(codec.dumps(dict(params or {}), "params", limits.PARAMS_BYTES))
    if contents_of(job) is None and not (isinstance(child, Member) and (child.children or child.submits)):
        job.params.check_names(values)
    label = _tag_of(values) if tag is None else limits.check_name(tag, "The tag of a submission", InvalidAction)
    repository, transactional = claim.worker.repository, claim.transaction.transactional
    # A step with `database=` cannot write the notice in its own transaction. Written after the commit, the notice could
    # be lost. Acted on before it, the child could start without its data. So it is written now, and takes effect when
    # the job is final.
    staged = transactional and claim.transaction.database is not repository.main
    try_out = partial(_try_out, job, str(child.name), claim.unit.instance_id, label, values, staged)
    if transactional and not staged:
        tx = RepositoryTransaction(repository, claim.ctx.connection, can_publish=False)
        with library_sql(tx.connection):
            notifying.send(tx, *try_out(tx.connection))
            tx.before_commit()
    else:
        with repository.read() as connection:
            pipeline_id, notice = try_out(connection)
        if staged:
            notice = notice._replace(submission=replace(notice.submission, receipt=_count(claim)))
        repository.transact(partial(notifying.send, pipeline_id=pipeline_id, notice=notice))


def _count(claim: ClaimedUnit) -> Receipt:
    """Count a submission in the checkpoint, which commits with the step's data, and give its receipt."""
    counts, claim_id = (
        claim.checkpoint.extensions.setdefault(execution_rows.SUBMITTED, {}),
        f"{claim.unit.id}.{claim.unit.attempt}",
    )
    number = counts.get(claim_id, 0) + 1
    claim.transaction.protect(_count, lambda: partial(counts.update, {claim_id: number - 1}))
    counts[claim_id] = number
    return Receipt(claim.unit.instance_id, claim_id, number)


def _try_out(
    job: Job, name: str, instance_id: int, tag: str, params: dict[str, Any], staged: bool, connection: sa.Connection
) -> tuple[int, SubmitNotice]:
    """Check a submission in memory, and return the id of its pipeline and the notice to send.

    This does not lock the pipeline, because the step's transaction could hold that lock for a long time.
    """
    for pipeline_id, pipeline_name in member_rows.holding(connection, instance_id):
        pipeline, latest = job.batch.jobs.get(pipeline_name), step_units.latest(connection, pipeline_id)
        if not isinstance(pipeline, Pipeline) or latest is None or latest.status in dry_run.OVER:
            continue
        environment = SqlEnvironment(pipeline, connection, pipeline_id, CallCache())
        plan = plans.of_members(job.batch.repository, connection, pipeline_id)
        earlier = inbox.submissions(connection, pipeline_id, _required_children(plan))
        run = StoredRunState(connection, pipeline_id, plan)
        for parent in run.members.find("instance_id", instance_id):
            offered = plan[parent.key]["submits"]
            keys = [key for field in ("name", "definition") for key in offered if dict(plan[key])[field] == name]
            if not keys:
                continue
            changes = Changes(run, environment, live=False)
            for notice in earlier:
                submissions.receive(changes, notice)
            submission = Submission(keys[0], tag, params)
            submissions.submit(changes, parent, submission)
            return pipeline_id, SubmitNotice(plan[keys[0]]["name"], instance_id, parent.id, submission, staged)
    raise InvalidAction(
        f"This job is not running as a member that may submit {name!r}. Launch it through a pipeline that has "
        f"Member(..., submits=[{name}])."
    )


def _required_children(plan: Plan) -> list[str]:
    """The names of the dynamic children that some dependency could mean.

    Only their unread submissions can change whether a new submission is valid.
    """
    targets = {dependency["target"] for spec in plan.values() for dependency in spec["needs"]}
    return [
        plan[key]["name"]
        for spec in plan.values()
        for key in spec["submits"]
        if any({plan[each]["name"], plan[each]["definition"]} & targets for each in subtree(plan, key))
    ]


def _tag_of(params: Mapping[str, Any]) -> str:
    text = ",".join(f"{name}={value}" for name, value in sorted(params.items()))
    if len(text) <= _TAG_LENGTH and text.isprintable():
        return text
    return hashlib.sha256(codec.canonical(params).encode()).hexdigest()[:16]
