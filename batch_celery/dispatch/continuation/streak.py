"""Lets a pool process go on to the next unit by itself, which saves the round trip through the main process.

Each unit still goes through Celery's tracer as a task of its own, with its own id, signals and events. The main process
holds one request for the whole streak, and renames it to the current task whenever that matters. A streak starts no
unit after a quarter of a second, so the user's own tasks get their turn.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from batch_celery.dispatch import internals, messages
from batch_celery.engine import claims
from batch_celery.engine.claims import Owner
from batch_celery.engine.offers import ClaimFilter
from batch_celery.engine.units import Offer, Unit
from batch_celery.model.results import describe
from batch_celery.runtime import execute

if TYPE_CHECKING:
    from batch_celery.dispatch.dispatcher import Dispatcher

log = logging.getLogger("batch_celery")

HEADER = "batch_streak"
SLICE = 0.25

current: ContextVar[Streak | None] = ContextVar("batch_streak", default=None)


class Permit(NamedTuple):
    """What the main process sends along with a task that may start a streak."""

    baton: int
    claim_filter: tuple[Any, ...]
    """The fields of the node's Reach."""
    sends_events: bool


class Streak:
    def __init__(self, dispatcher: Dispatcher, permit: Permit, hostname: str) -> None:
        self.dispatcher, self.permit, self.hostname = dispatcher, permit, hostname
        self.shared_state = dispatcher.pool_shared_state()
        self.claim_filter = ClaimFilter(*permit.claim_filter)
        self.claimed: tuple[Unit, bool] | None = None
        """The unit that the next task runs."""
        self.last: Unit | None = None
        self.kept: Offer | None = None
        self._baton: dict[str, Any] = {}
        self._until = time.monotonic() + SLICE

    def wants(self, offer: Offer) -> bool:
        """Whether this process will run a step that it is about to queue, so that no other needs to hear of it."""
        # The pool has no timer for a task that it did not start.
        return self._may_go_on() and not (offer.time_limit or offer.soft_time_limit) and self.claim_filter.covers(offer)

    def reserve(self, offer: Offer) -> None:
        self.kept = offer

    def run(self, trace: Callable[..., Any], task_id: str, args: Any, request: dict[str, Any]) -> Any:
        """Trace the first task and those that follow. The main process reports the end of the last one."""
        token = current.set(self)
        try:
            result = trace(task_id, args, {}, request)
            while (summary := internals.success_of(result)) and (headers := self._claim_next()):
                ended_id, task_id, args = task_id, headers["id"], headers["args"]
                if self.permit.sends_events:
                    self.dispatcher.publisher.announce(self.hostname, ended_id, summary, headers)
                result = trace(task_id, args, {}, request | headers)
            return result
        finally:
            current.reset(token)

    def _pass_baton(self, **news: Any) -> None:
        self._baton |= news
        self.shared_state.batons.write(self.permit.baton, self._baton)

    def _may_go_on(self) -> bool:
        limit = self.dispatcher.repository.settings.unreachable_after
        return (
            time.monotonic() < self._until
            and self.shared_state.reason_to_leave(self.claim_filter.node_id, limit) is None
        )

    def _claim_next(self) -> dict[str, Any] | None:
        kept, last, self.kept, self.last = self.kept, self.last, None, None
        if kept is None and (last is None or not self._may_go_on()):
            return None
        task_id = messages.new_task_id()
        owner = Owner(self.claim_filter.node_id, self.hostname, task_id)
        try:
            repository = self.dispatcher.repository
            with execute.working_for(repository, owner):
                if kept is not None:
                    self.claimed = claims.claim(repository, kept.id, kept.attempt, owner)
                elif last is not None:
                    self.claimed = claims.claim_after(repository, self.claim_filter, last, owner)
            if self.claimed is None:
                return None
            # Inside the try: until the baton is passed, the main process would blame an error on the finished task.
            unit = self.claimed[0]
            headers = messages.taken_headers(unit.offer, task_id)
            args = messages.pointer(self.dispatcher.repository.id, unit.offer._replace(attempt=unit.attempt - 1))
            self._pass_baton(task=[task_id, headers["shadow"], headers["argsrepr"], args])
        except Exception as error:
            # The finished task has still succeeded. The claim may have gone through, so the main process must look.
            log.warning("Could not take the next unit: %s", describe(error))
            self._pass_baton(doubtful=task_id)
            return None
        return headers | {"args": args}
