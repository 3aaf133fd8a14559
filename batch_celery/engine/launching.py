"""Starting an execution, or saying why not."""

import hashlib
import uuid
from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from batch_celery.engine import advance, definitions, history, instance_keys, tracing, versions
from batch_celery.engine.executions import lock
from batch_celery.engine.instance_keys import NEW_PREFIX as NEW_PREFIX
from batch_celery.engine.repository import RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.errors import (
    AlreadyComplete,
    AlreadyRunning,
    DefinitionChanged,
    LaunchRefused,
    NotRestartable,
)
from batch_celery.model import codec, job_limits
from batch_celery.model.graph import Graph
from batch_celery.model.params import CheckedParams
from batch_celery.model.position import Position, next_position
from batch_celery.model.status import EXECUTING, Status
from batch_celery.model.text import without_secrets
from batch_celery.repository.columns import AnyRow, new_id, now, upsert
from batch_celery.repository.formats import load_status
from batch_celery.repository.schema import executions, instances

_NEW_INSTANCE_HINT = (
    "A new instance, with --new (new=True in Python), would repeat all of the work that this one has done."
)


@dataclass(frozen=True)
class Launch:
    job_name: str
    graph: Graph
    params: CheckedParams
    new: bool = False
    key: str | None = None
    """The key of the instance, where it is not that of the parameters."""
    params_checked: bool = True
    """False if the job's own validators have yet to see the parameters."""
    runner: str | None = None
    parent: Unit | None = None
    restarts: int | None = None
    """The execution to go on from, which must be its instance's latest."""
    accepts_changed_files: bool = False
    keeps_graph: bool = False
    """Whether a restart follows `graph` even if the workers have another version of the job."""
    trace_context: str | None = None
    """That of the pipeline whose member this is. Any other launch belongs to the trace of its caller."""


def launch(tx: RepositoryTransaction, request: Launch) -> int:
    """Add an execution and queue its first units. On a refusal, the caller must roll back."""
    connection = tx.connection
    if request.restarts is None:
        job_limits.check_params(request.job_name, request.graph, request.params.values)
    definition_id = definitions.save(connection, request.graph)
    identity = {"job_name": request.job_name, "params_key": _key(tx, request)}
    upsert(connection, instances, identity, {"params": codec.dumps(request.params.identifying)})
    instance = connection.execute(sa.select(instances).filter_by(**identity).with_for_update()).one()
    last = latest_execution(connection, instance.id)
    if request.runner is None and request.parent is None and not request.keeps_graph:
        definition_id = versions.of_workers(tx, request.job_name, definition_id, last)
        request = replace(request, graph=definitions.load(tx.repository, connection, definition_id))
    _check(tx, request, instance.purged_as, last)
    position = next_position(last.position if last else None)
    if request.accepts_changed_files:
        position["accepts_changed_files"] = True

    span = tracing.LaunchSpan(request.job_name, request.trace_context)
    values = {
        "instance_id": instance.id,
        "number": last.number + 1 if last else 1,
        "job_name": request.job_name,
        "definition_id": definition_id,
        "root_id": request.parent and request.parent.root_id,
        "parent_unit_id": request.parent and request.parent.id,
        "runner": request.runner,
        "status": Status.STARTING.value,
        "exit_code": EXECUTING,
        "params": codec.dumps(request.params.values),
        "params_checked": request.params_checked,
        "job_state": last.job_state if last else "{}",
        "job_state_writers": last.job_state_writers if last else {},
        "position": position,
        "trace_context": span.context,
    }
    try:
        execution_id = new_id(connection.execute(executions.insert().values(created_at=now()), values))
    except IntegrityError:
        # This happens only in a caller's own transaction, whose old snapshot hid the other launch.
        raise AlreadyRunning(f"{_describe(request)} was launched by someone else a moment ago.") from None
    history.record(tx, history.RESTART if last else history.LAUNCH, request.job_name, (instance.id, execution_id))
    execution = lock(tx, execution_id, None)
    for extension in tx.repository.extensions:
        extension.launched(execution)
    advance.begin_job(execution)
    span.end(execution_id)
    return execution_id


def derived_key(source: str) -> str:
    """A key for an instance that is forced to be new. The same `source` always gives the same key."""
    return NEW_PREFIX + hashlib.sha256(source.encode()).hexdigest()[:32]


def latest_execution(connection: sa.Connection, instance_id: int) -> AnyRow | None:
    query = sa.select(executions).where(executions.c.instance_id == instance_id)
    return connection.execute(query.order_by(executions.c.number.desc()).limit(1)).first()


def _key(tx: RepositoryTransaction, request: Launch) -> str:
    if request.new:
        return NEW_PREFIX + uuid.uuid4().hex
    return request.key or instance_keys.find(tx, request.job_name, request.graph, request.params)


def _check(tx: RepositoryTransaction, request: Launch, purged_as: str | None, last: AnyRow | None) -> None:
    what = _describe(request)
    if purged_as is not None:
        error = AlreadyComplete if purged_as in (Status.COMPLETED, Status.ABANDONED) else NotRestartable
        raise error(f"{what} ended {purged_as} in an execution that has since been purged. {_NEW_INSTANCE_HINT}")
    if last is None:
        return
    if was_restarted := request.restarts not in (None, last.id):
        what = f"Execution {request.restarts} was already restarted. {what}"
    if load_status(last.status).is_running:
        raise AlreadyRunning(f"{what} is already running, as execution {last.id}. Wait for it, or stop it.", last.id)
    if last.status in (Status.COMPLETED, Status.ABANDONED):
        ended = "has already completed" if last.status == Status.COMPLETED else "was abandoned"
        raise AlreadyComplete(f"{what} {ended}, as execution {last.id}. {_NEW_INSTANCE_HINT}", last.id)
    if was_restarted:
        raise LaunchRefused(f"{what} has since ended {last.status}, as execution {last.id}. Restart that one.", last.id)
    if not request.graph["restartable"]:
        raise NotRestartable(
            f"{what} ended {last.status} as execution {last.id}, and is not restartable. {_NEW_INSTANCE_HINT}", last.id
        )
    earlier = definitions.load(tx.repository, tx.connection, last.definition_id)
    for extension in tx.repository.extensions:
        if problem := extension.restart_problem(tx, last.instance_id, earlier, request.graph):
            raise DefinitionChanged(f"{what} cannot go on from execution {last.id}: {problem}", last.id)
    if problem := _restart_problem(last.position, earlier, request.graph):
        raise DefinitionChanged(
            f"{what} cannot go on from execution {last.id}: {problem}. Put the step back as it was until this "
            f"instance has completed. {_NEW_INSTANCE_HINT}",
            last.id,
        )


def _restart_problem(position: Position, earlier: Graph, graph: Graph) -> str | None:
    """Why a restart cannot go on with `graph`, if so.

    A renamed step would run again from the start. A step of another kind would misread its checkpoint.
    """
    for name, record in position["steps"].items():
        was, spec = earlier["steps"].get(name), graph["steps"].get(name)
        if was is None or was.get("handles_failure"):
            continue
        if spec is None:
            return f"its step {name!r} ended {record['status']}, but the job no longer has a step of that name"
        if record["status"] in (Status.FAILED, Status.STOPPED) and spec["kind"] != was["kind"]:
            return f"its unfinished step {name!r} was a {was['kind']} step, but is now a {spec['kind']} step"
    return None


def _describe(request: Launch) -> str:
    shown = list(without_secrets(request.params.identifying).items())[:20]
    params = ", ".join(f"{name}={value!s:.200}" for name, value in shown)
    return f"Job {request.job_name!r}" + (f" with {params}" if params else "")
