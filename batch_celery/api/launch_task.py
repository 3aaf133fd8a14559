"""The Celery task behind `job.s()`."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from celery import Signature, states
from celery.result import EagerResult

from batch_celery.dispatch import config
from batch_celery.dispatch.tasks import FixedTask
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

    def apply_async(self, args: Any = None, kwargs: Any = None, task_id: str | None = None, **options: Any) -> Any:
        kwargs = dict(kwargs or {})
        if (key := kwargs.pop("computed", None)) is not None:
            # When it is sent, and not when it runs: a queue may hold it past midnight.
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
        return _launch(batch, _message_id(task.request), job, params, new)

    batch.app.task(name=NAME, base=LaunchTask, bind=True, shared=False, batch=batch)(launch)


def signature(job: Job, params: Any, *, new: bool) -> Signature:
    if callable(params):
        if params not in job.computed:
            job.computed.append(params)
        given = {"computed": _key(job, params)}
    else:
        given = {"params": _encode(job, params)}
    return Signature(NAME, kwargs={"job": job.name, "new": new, **given}, immutable=True, app=job.batch.app)


def _message_id(request: Any) -> str:
    """A chain that is sent again gives its last task the same id, so the task before it has to tell them apart."""
    own = request.id or str(uuid.uuid4())
    # A retry is its own parent, if it had none.
    return own if request.parent_id in (None, own) else f"{request.parent_id} {own}"


def _launch(batch: BaseBatch, message_id: str, job: str, params: Any = None, new: bool = False) -> int:
    # A signature carries its own JSON, so that dates keep their type. A schedule that was typed in has a plain dict.
    params = codec.loads(params) if isinstance(params, str) else params
    request = batch.request(job, params, new=False)
    if not new:
        return batch.launcher.launch(request)
    try:
        # The message names its instance, so a second delivery meets the first.
        return batch.launcher.launch(replace(request, key=derived_key(message_id)))
    except LaunchRefused as refusal:
        if refusal.execution_id is None:
            raise
        return refusal.execution_id


def _encode(job: Job, params: Any) -> str:
    """Values are checked where the job is launched: a file may not be there yet when a schedule is defined."""
    if params is not None and not isinstance(params, Mapping):
        params = job.params.check(params).values
    job.params.check_names(params or {})
    return codec.dumps(params or {}, "params", limits.PARAMS_BYTES)


def _job(batch: BaseBatch, name: str) -> Job:
    if name not in batch.jobs:
        raise batch.no_such_job(name)
    return batch.jobs[name]


def _key(job: Job, function: Any) -> str:
    """Beat stores its schedule, so a signature names the function instead of holding it."""

    def name(each: Any) -> str:
        return f"{getattr(each, '__module__', '')}.{getattr(each, '__qualname__', type(each).__name__)}"

    return f"{name(function)}#{[each for each in job.computed if name(each) == name(function)].index(function)}"


def _computed(job: Job, key: str) -> Any:
    for function in job.computed:
        if _key(job, function) == key:
            return function
    raise DefinitionError(
        f"A signature of job {job.name!r} takes its parameters from {key}, which this process does not know. "
        "Call job.s(function) at the top level of a module that beat and the workers import."
    )
