"""`submit`: adding a child to the member that the running step belongs to."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import sqlalchemy as sa

from batch_celery.api.job import Job
from batch_celery.db.step_connections import own_sql
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.errors import InvalidAction
from batch_celery.model import codec, limits
from batch_celery.pipelines import children
from batch_celery.pipelines.answers import Answers
from batch_celery.pipelines.compiler import contents_of
from batch_celery.pipelines.members import Member
from batch_celery.pipelines.pipeline import Pipeline
from batch_celery.pipelines.plan import Plan, subtree
from batch_celery.pipelines.rules import Rules
from batch_celery.pipelines.storage import StoredLedger
from batch_celery.pipelines.store import member_rows, watching
from batch_celery.pipelines.store.watching import Notice
from batch_celery.pipelines.surroundings import Surroundings
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.context import claim_of, current_step

_TAG_LENGTH = 100


def submit(child: Job | Member, params: Mapping[str, Any] | None = None, *, tag: str | None = None) -> None:
    """Add one of the children that the member lists in `submits`. It takes effect when the step next commits.

    From a step with `database=`, it takes effect when the job has ended in a final state, if the step committed it.
    Repeating a submission does nothing. `tag` tells children apart, and is made from `params` by default.
    """
    run, job = claim_of(current_step()), cast(Job, child.job if isinstance(child, Member) else child)
    if not isinstance(job, Job) or not isinstance(params, Mapping | None):
        raise InvalidAction(f"submit takes a job or a member, and a dict, but got {child!r:.80} and {params!r:.80}.")
    values = codec.loads(codec.dumps(dict(params or {}), "params", limits.PARAMS_BYTES))
    if contents_of(job) is None and not (isinstance(child, Member) and (child.children or child.submits)):
        job.params.check_names(values)
    label = _tag_of(values) if tag is None else limits.check_name(tag, "The tag of a submission", InvalidAction)
    repository, transactional = run.worker.repository, run.transaction.transactional
    # No transaction covers two databases. Posted later it could be lost, and acted on now it would outrun the data.
    staged = transactional and run.transaction.database is not repository.main
    try_out = partial(_try_out, job, str(child.name), run.unit.instance_id, label, values, staged)
    if transactional and not staged:
        tx = RepositoryTransaction(repository, run.ctx.connection, can_publish=False)
        with own_sql(tx.connection):
            _post(*try_out(tx.connection), tx)
            tx.before_commit()
    else:
        with repository.read() as connection:
            pipeline_id, notice = try_out(connection)
        if staged:
            notice.details["receipt"] = _count(run)
        repository.transact(partial(_post, pipeline_id, notice))


def _count(run: ClaimedUnit) -> list[Any]:
    """Count a submission in the checkpoint, which commits with the step's data, and give its receipt."""
    counts, claim = run.checkpoint.extensions.setdefault(member_rows.SUBMITTED, {}), f"{run.unit.id}.{run.unit.attempt}"
    number = counts.get(claim, 0) + 1
    run.transaction.protect(_count, lambda: partial(counts.update, {claim: number - 1}))
    counts[claim] = number
    return [run.unit.instance_id, claim, number]


def _post(pipeline_id: int, notice: Notice, tx: RepositoryTransaction) -> None:
    watching.post(tx, pipeline_id, notice)
    watching.wake(tx, pipeline_id)


def _try_out(
    job: Job, name: str, instance_id: int, tag: str, params: dict[str, Any], staged: bool, connection: sa.Connection
) -> tuple[int, Notice]:
    """The pipeline that takes a submission, and the notice. It takes no lock, which the step might hold for long."""
    for pipeline_id, pipeline_name in member_rows.holding(connection, instance_id):
        pipeline, at = job.batch.jobs.get(pipeline_name), watching.anchor(connection, pipeline_id)
        if not isinstance(pipeline, Pipeline) or at is None or at.status in ("COMPLETED", "ABANDONED"):
            continue
        world = Surroundings(pipeline, connection, pipeline_id, Answers())
        plan = world.plan_of(pipeline_id)
        earlier = member_rows.submissions(connection, pipeline_id, _required_children(plan))
        ledger = StoredLedger(connection, pipeline_id)
        for parent in ledger.nodes.find("instance_id", instance_id):
            offered = plan[parent.key]["submits"]
            keys = [key for field in ("name", "definition") for key in offered if dict(plan[key])[field] == name]
            if not keys:
                continue
            rules = Rules(plan, ledger, world, live=False)
            for notice in earlier:
                children.heard(rules, **notice.details)
            children.submit(rules, parent, keys[0], tag, params)
            details = {"parent": parent.id, "key": keys[0], "tag": tag, "params": params, "staged": staged}
            return pipeline_id, Notice(watching.SUBMIT, plan[keys[0]]["name"], instance_id, details)
    raise InvalidAction(
        f"This job is not running as a member that may submit {name!r}. Launch it through a pipeline that has "
        f"Member(..., submits=[{name}])."
    )


def _required_children(plan: Plan) -> list[str]:
    """The dynamic children that can change what a dependency means. Only their unread submissions matter."""
    targets = {need["target"] for spec in plan.values() for need in spec["needs"]}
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
