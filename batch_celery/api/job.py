"""`Job`: a definition that belongs to a batch, and can be launched."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container
from datetime import date, timedelta, tzinfo
from typing import TYPE_CHECKING, Any

from batch_celery.api import launch_task
from batch_celery.api.execution import Execution
from batch_celery.api.launcher import Transaction
from batch_celery.api.schedule import DEFAULT_NAME, AfterPrevious, ParamsOfTime, Schedule
from batch_celery.engine.history import acting
from batch_celery.engine.launching import Launch
from batch_celery.model.flows import FlowElement
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.settings import Duration

if TYPE_CHECKING:
    from celery import Signature
    from celery.schedules import crontab

    from batch_celery.api.batch import BaseBatch


class Job(JobDefinition):
    """Made by `batch.job`. A launch with the parameters of a failed or stopped instance restarts it."""

    def __init__(self, batch: BaseBatch, name: str, flow: FlowElement, **options: Any) -> None:
        super().__init__(name, flow, **options)
        self.batch = batch
        self.computed: list[Callable[[], Any]] = []
        """The functions that were passed to `s`, which compute a signature's parameters."""
        self.schedules: dict[str, Schedule] = {}

    def launch(
        self,
        params: Any = None,
        *,
        connection: Transaction | None = None,
        new: bool = False,
        by: str | None = None,
        reason: str | None = None,
    ) -> Execution:
        """Queue the job for the workers and return at once. A refusal raises a subclass of `LaunchRefused`.

        With `connection`, the launch is part of that transaction, as it is inside Django's `atomic()`. `new` makes a
        new instance whatever the parameters. `by` and `reason` are for the history.
        """
        with acting(by, reason):
            return Execution(self.batch, self.batch.launcher.launch(self.request(params, new=new), connection))

    def run(
        self, params: Any = None, *, new: bool = False, by: str | None = None, reason: str | None = None
    ) -> Execution:
        """Run the job to its end in this thread, with no worker. A failure is in the result and is not raised."""
        with acting(by, reason):
            return self.batch.execution(self.batch.launcher.run(self.request(params, new=new)))

    def schedule(
        self,
        when: str | crontab | timedelta,
        *,
        params: ParamsOfTime = None,
        timezone: str | tzinfo | None = None,
        skip: Container[date] = (),
        after_previous: AfterPrevious = "ended",
        deadline: Duration | None = None,
        name: str = DEFAULT_NAME,
    ) -> Schedule:
        """Have the workers launch the job once for each due time. It begins when a worker starts with it.

        With a function of the due time as `params`, every missed time is made up, in order. Otherwise each time is a
        new instance, and one run makes up for an outage. `deadline` counts from the time that was due.
        """
        frame = inspect.currentframe()
        assert frame is not None and frame.f_back is not None
        self.schedules[name] = made = Schedule(
            self,
            when,
            frame.f_back,
            name=name,
            params=params,
            timezone=timezone,
            skip=skip,
            after_previous=after_previous,
            deadline=deadline,
        )
        return made

    def s(self, params: Any = None, *, new: bool = False) -> Signature:
        """A Celery signature that launches the job and returns the execution's id, for beat or a canvas.

        `params` may be a function of no arguments, which is called each time that the signature is sent.
        """
        return launch_task.signature(self, params, new=new)

    def request(self, params: Any, *, new: bool) -> Launch:
        return Launch(self.name, self.graph, self.params.check_launch(params), new=new)
