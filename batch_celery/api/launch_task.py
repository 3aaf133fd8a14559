"""The Celery task behind `job.s()`."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from celery import Signature, states
from celery.result import AsyncResult, EagerResult

from batch_celery.dispatch import config
from batch_celery.dispatch.internals.celery_task import FixedTask
from batch_celery.engine.launching import derived_key
from batch_celery.errors import BatchError, DefinitionError, LaunchRefused, RepositoryUnavailable
from batch_celery.model import codec, limits

if TYPE_CHECKING:
    from batch_celery.api.batch import BaseBatch
    from batch_celery.api.job import Job

NAME = "batch.launch"


class LaunchTask(FixedTask):
    batch: BaseBatch
    # A launch that is delivered twice is refused the second time, so it can be acknowledged late.
    acks_late = reject_on_worker_lost = retry_backoff = True
    autoretry_for = (RepositoryUnavailable,)
    retry_backoff_max = 30
    max_retries = None

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        **options: Any,
    ) -> AsyncResult:
        kwargs = dict(kwargs or {})
        if (key := kwargs.pop("computed", None)) is not None:
            # Compute the parameters now. They often hold today's date, and the message may wait past midnight.
            job = _job(self.batch, kwargs["job"])
            kwargs["params"] = _encode(job, _computed(job, key)())
        if config.has_broker(self.app):
            return super().apply_async(args, kwargs, task_id, **options | {"serializer": config.serializer(self.app)})
        if any(options.get(name) for name in ("chain", "chord", "link", "link_error", "eta", "countdown")):
            raise BatchError("On batch:// a launch cannot be delayed or be part of a canvas. Use a flow, or a broker.")
        task_id = task_id or str(uuid.uuid4())
        return EagerResult(task_id, _launch(self.batch, task_id, **kwargs), states.SUCCESS, name=NAME)


def register(batch: BaseBatch) -> None:
    def launch(task: LaunchTask, job: str, params: Any = None, new: bool = False, computed: str | None = None) -> int:
        if computed is not None:
            params = _encode(_job(batch, job), _computed(_job(batch, job), computed)())
        return _launch(batch, _message_id(task), job, params, new)

    batch.app.task(name=NAME, base=LaunchTask, bind=True, shared=False, batch=batch)(launch)


def signature(job: Job, params: Any, *, new: bool) -> Signature:
    if callable(params):
        if params not in job.computed:
            job.computed.append(params)
        given = {"computed": _key(job, params)}
    else:
        given = {"params": _encode(job, params)}
    return Signature(NAME, kwargs={"job": job.name, "new": new, **given}, immutable=True, app=job.batch.app)


def _message_id(task: LaunchTask) -> str:
    """An id that is the same for each delivery of one message, and different for any other message.

    A chain that is sent twice gives its last task the same id both times. So the parent task's id is included.
    """
    request = task.request
    own = request.id or str(uuid.uuid4())
    # When a task that has no parent is retried, Celery makes it its own parent.
    return own if request.parent_id in (None, own) else f"{request.parent_id} {own}"


def _launch(batch: BaseBatch, message_id: str, job: str, params: Any = None, new: bool = False) -> int:
    # A signature carries its own JSON, so that dates keep their type. A schedule that was typed in has a plain dict.
    params = codec.loads(params) if isinstance(params, str) else params
    request = batch.request(job, params, new=False)
    if not new:
        return batch.launcher.launch(request)
    try:
        # The instance's key comes from the message's id, so a second delivery is refused as the same instance.
        return batch.launcher.launch(replace(request, key=derived_key(message_id)))
    except LaunchRefused as refusal:
        if refusal.execution_id is None:
            raise
        return refusal.execution_id


def _encode(job: Job, params: Any) -> str:
    """Checks only the names. The values are checked at the launch, since a file may not exist until then."""
    if params is not None and not isinstance(params, Mapping):
        params = job.params.check(params).values
    job.params.check_names(params or {})
    return codec.dumps(params or {}, "params", limits.PARAMS_BYTES)


def _job(batch: BaseBatch, name: str) -> Job:
    if name not in batch.jobs:
        raise batch.no_such_job(name)
    return batch.jobs[name]


def _key(job: Job, function: Callable[[], Any]) -> str:
    """Beat stores its schedule, so a signature names the function instead of holding it."""

    def name(each: object) -> str:
        return f"{getattr(each, '__module__', '')}.{getattr(each, '__qualname__', type(each).__name__)}"

    return f"{name(function)}#{[each for each in job.computed if name(each) == name(function)].index(function)}"


def _computed(job: Job, key: str) -> Callable[[], Any]:
    for function in job.computed:
        if _key(job, function) == key:
            return function
    raise DefinitionError(
        f"A signature of job {job.name!r} takes its parameters from {key}, which this process does not know. "
        "Call job.s(function) at the top level of a module that beat and the workers import."
    )
