"""The Celery task behind `job.s()`."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from celery import Signature, states
from celery.exceptions import Retry
from celery.result import AsyncResult, EagerResult

from batch_celery.dispatch import config
from batch_celery.dispatch.internals import celery_base_task
from batch_celery.dispatch.internals.celery_task import FixedTask
from batch_celery.dispatch.tasks import base_task
from batch_celery.engine.history import acting
from batch_celery.engine.launching import Launch, derived_key
from batch_celery.errors import (
    AlreadyComplete,
    AlreadyRunning,
    BatchError,
    DefinitionError,
    LaunchRefused,
    RepositoryUnavailable,
)
from batch_celery.model import codec, limits
from batch_celery.model.results import message_of

if TYPE_CHECKING:
    from batch_celery.api.batch import BaseBatch
    from batch_celery.api.job import Job

log = logging.getLogger("batch_celery")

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
        request = celery_base_task.local_request(task_id, [], kwargs)
        return EagerResult(task_id, self.launch(request, task_id, **kwargs), states.SUCCESS, name=NAME)

    def launch(
        self,
        request: celery_base_task.Request,
        message_id: str,
        job: str,
        params: Any = None,
        new: bool = False,
        computed: str | None = None,
    ) -> int | None:
        """The id of the new execution, or of the one that makes it needless. None if that one has been purged."""
        checked: list[Launch] = []

        def check() -> None:
            given = params
            if computed is not None:
                given = _encode(_job(self.batch, job), _computed(_job(self.batch, job), computed)())
            # A signature carries its own JSON, so that dates keep their type. A typed-in schedule has a plain dict.
            checked.append(self.batch.request(job, codec.loads(given) if isinstance(given, str) else given, new=False))

        def store(_: None) -> int | None:
            try:
                with acting(f"task {NAME}"):
                    return _launch(self.batch, message_id, checked[0], new)
            except (AlreadyRunning, AlreadyComplete) as refusal:
                log.warning("Nothing was launched. %s", message_of(refusal))
                self._drop_followers(request, refusal)
                return refusal.execution_id

        # Only the user's code runs inside the base Task's `__call__`. That may hold a transaction on another database
        # than the repository, and a launch inside such a transaction is refused.
        return base_task.call(self.app, NAME, request, check, store, retried=(RepositoryUnavailable, Retry))

    def _drop_followers(self, request: celery_base_task.Request, refusal: LaunchRefused) -> None:
        """The rest of a chain has followed the launch that was accepted. It must not run again at each later tick."""
        if request.chain:
            # Give the dropped tasks a result, or whoever waits for them would wait for ever.
            next_id = request.chain[-1]["options"].get("task_id") or str(uuid.uuid4())
            self.backend.mark_as_failure(next_id, refusal, request=request, call_errbacks=False)
        request.chain = request.callbacks = None


def register(batch: BaseBatch) -> None:
    def launch(
        task: LaunchTask, job: str, params: Any = None, new: bool = False, computed: str | None = None
    ) -> int | None:
        try:
            return task.launch(task.request, _message_id(task), job, params, new, computed)
        except Retry as asked:  # By the app's base Task, which has sent no message.
            when = {"eta" if isinstance(asked.when, datetime) else "countdown": asked.when}
            raise task.retry(exc=asked.exc, **when) from None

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


def _launch(batch: BaseBatch, message_id: str, request: Launch, new: bool) -> int:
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
