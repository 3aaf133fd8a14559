"""A request is the object that stands for one task in the worker's main process."""

import time
from contextlib import suppress
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.worker import state
from celery.worker.request import Request


class HookedRequest(Request):  # type: ignore[misc]
    """Turns Celery's own methods into hooks. A subclass overrides `refresh`, `may_cancel` and the `when_` methods."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.received_at = time.monotonic()

    def __init_subclass__(cls) -> None:
        # For each task Celery makes a subclass, whose `on_success` does not call that of its base.
        if (on_success := vars(cls).get("on_success")) is not None:

            def refreshed(self: HookedRequest, *args: Any, **options: Any) -> Any:
                self.refresh()
                return on_success(self, *args, **options)

            cls.on_success = refreshed

    def refresh(self) -> None:
        """Called when the task has ended, and before Celery reports on it. This is the place to call `rename`."""

    def may_cancel(self) -> bool:
        """Asked when Celery wants to kill the task, as it does at a cold shutdown and when it loses the broker."""
        return True

    def when_started(self) -> None:
        """The pool has started the task."""

    def when_failed(self, error: BaseException) -> None:
        """The task has raised `error`, or its process has died."""

    def when_timed_out(self, limit: float) -> None:
        """The task is being killed at its hard time limit."""

    def when_revoked(self) -> None:
        """The task was revoked before it started, or was terminated while it ran."""

    def when_unkillable(self) -> None:
        """The task was to be terminated, but its pool cannot do that. It goes on."""

    def set_header(self, name: str, value: object) -> None:
        """Pass a value to the pool, where the task finds it in `task.request`."""
        self.request_dict[name] = value

    def rename(self, task_id: str, name: str, argsrepr: str, args: list[Any]) -> None:
        """Stand for another task from now on, in events and in remote control."""
        if state.requests.pop(self.task_id, None) is not None:
            state.requests[task_id] = self
        self.id, self.name, self._argsrepr, self._args = task_id, name, argsrepr, args

    def sends_task_events(self) -> bool:
        eventer = self.eventer
        return bool(eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups))

    # The rest are Celery's methods.

    def cancel(self, *args: Any, **options: Any) -> None:
        if self.may_cancel():
            # The threads and solo pools cannot kill. In the solo pool that error would be raised inside the task.
            with suppress(NotImplementedError):
                super().cancel(*args, **options)

    def terminate(self, *args: Any, **options: Any) -> None:
        try:
            super().terminate(*args, **options)
        except NotImplementedError:
            self.when_unkillable()

    def send_event(self, type: str, **fields: Any) -> None:
        # This event is always about the task that the pool was given, even if the pool has finished it by now.
        if type != "task-started":
            self.refresh()
        super().send_event(type, **fields)

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.when_started()
        super().on_accepted(pid, time_accepted)

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> None:
        self.refresh()
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        # Celery goes first. It may find that the task was terminated, and `when_revoked` must then be called first.
        super().on_failure(exc_info, send_failed_event, return_ok)
        self.when_failed(error)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        self.refresh()
        if not soft:
            self.when_timed_out(timeout)
        super().on_timeout(soft, timeout)

    def _announce_revoked(self, *args: Any) -> None:
        self.refresh()
        self.when_revoked()
        super()._announce_revoked(*args)


def current() -> list[HookedRequest]:
    """This worker's hooked requests, whether they are running or waiting. Any thread may call this."""
    return [request for request in list(state.requests.values()) if isinstance(request, HookedRequest)]
