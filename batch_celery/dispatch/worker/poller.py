"""Feeds a worker's pool from the database."""

import os
import select
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from batch_celery.cluster.liveness import Session
from batch_celery.db import connections, forking
from batch_celery.dispatch import config, internals, messages
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.worker.broker import BrokerWatch
from batch_celery.dispatch.worker.search import Search
from batch_celery.engine import offers
from batch_celery.engine.offers import ClaimFilter
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Offer
from batch_celery.model.settings import BROKER, DATABASE

_SLOT_CHECK = 0.05
_BROKER_QUIET = 1.0


class Poller:
    """Takes database-mode units as slots come free, and broker-mode units whose messages are overdue.

    The second is why nothing is ever published twice: a lost, hoarded or misdelivered message only delays its unit.
    """

    def __init__(
        self,
        worker: Any,
        repository: Repository,
        shared_state: SharedState,
        session: Session,
        claim_filter: Callable[[], ClaimFilter],
        broker: BrokerWatch,
        *,
        steps_rank_last: bool,
    ) -> None:
        self.worker, self.repository, self.shared_state, self.session = worker, repository, shared_state, session
        self.claim_filter, self.broker, self.settings = claim_filter, broker, repository.settings
        self.loop = BackgroundLoop(
            "search for work", self._work, rest_after_error=min(1.0, self.settings.heartbeat_interval)
        )
        self.last_message = float("-inf")
        """When a unit last came through the broker."""
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._look_at = {BROKER: 0.0, DATABASE: 0.0}
        """Overdue units come first, or a steady supply of the others would leave them no slot."""
        self._search = Search(repository)
        self._handed: dict[int, float] = {}
        """The units on their way to the event loop, and since when."""
        self._loop_answers = False
        self._had_room = time.monotonic()
        self._steps_rank_last = steps_rank_last
        self._is_behind = False
        """Whether units are overdue because the broker ranks them behind the user's own tasks, which keep coming."""

    @property
    def is_stuck(self) -> bool:
        """Whether no round has ended recently. Time spent handing a unit to a full pool does not count."""
        if self._handed and internals.pool_blocks_consumer(self.worker):
            self.loop.worked_at = time.monotonic()
        # It rests for up to a heartbeat or a poll between its rounds.
        return time.monotonic() - self.loop.worked_at > self.settings.unreachable_after + self.settings.poll_interval

    def wake(self, *_: Any, **__: Any) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, b".")

    def stop(self) -> None:
        self.loop.stop(self.wake)
        self.session.close()

    def _work(self) -> float:
        node_id = self.shared_state.node_id
        if not node_id:  # Until the node has joined, the session is in the hands of the thread that joins.
            return self.settings.poll_interval
        connections.owner.set(node_id)
        was_listening, listening = self.session.pid is not None, self.session.open()
        if listening and not was_listening:
            self._look_at[DATABASE] = 0.0
            self._search.start_over()
        if self.shared_state.draining:
            # A signal does not interrupt the event loop, which would notice the shutdown only at its next timer.
            internals.in_event_loop(self.worker, lambda: None)
        fit = self.shared_state.reason_to_leave(node_id, self.settings.unreachable_after) is None
        fit = fit and self.broker.answers and self._loop_is_running()
        self._wait(self._take(listening=listening) if fit else self.settings.poll_interval, listening=listening)
        return 0.0

    def _take(self, *, listening: bool) -> float:
        """Fill the free slots, and return how long to wait before looking again."""
        moment = time.monotonic()
        if self._room() > 0:
            self._had_room = moment
        elif moment - self._had_room > 2 * self.settings.rescue_after and self._crowded_out():
            # The user's own tasks may never leave a slot free, so now and then a unit joins their queue.
            self._had_room = moment
            self._take_overdue()
            self._hand_over(offers.take(self.repository, self.claim_filter(), DATABASE, 1))
        elif self._is_behind and self._crowded_out():
            self._take_overdue()

        slow = min(self.settings.heartbeat_interval, self.settings.rescue_after)
        for handler, due in self._look_at.items():
            if moment < due or (room := self._room()) <= 0:
                continue
            # While messages flow, an overdue unit's is probably on its way. Taking the oldest finds one that is not.
            flowing = handler == BROKER and moment - self.last_message <= _BROKER_QUIET
            if handler == DATABASE:
                found = self._search.take(self.claim_filter(), room, listening=listening)
            else:
                found = offers.take(self.repository, self.claim_filter(), handler, 1 if flowing else room)
            self._hand_over(found)
            if flowing or len(found) < room:
                polls = handler == DATABASE and not listening
                self._look_at[handler] = moment + (self.settings.poll_interval if polls else slow)
        # Nothing tells us when one of the user's own tasks ends, so a full pool is watched.
        return max(min(self._look_at.values()) - time.monotonic(), 0.0 if self._room() > 0 else _SLOT_CHECK)

    def _take_overdue(self) -> None:
        found = offers.take(self.repository, self.claim_filter(), BROKER, 1)
        self._hand_over(found)
        self._is_behind = self._steps_rank_last and bool(found)

    def _wait(self, timeout: float, *, listening: bool) -> None:
        poll = select.poll()
        for source in (self._reader, self.session) if listening else (self._reader,):
            poll.register(source, select.POLLIN)
        with forking.background_work.lifted():
            ready = {descriptor for descriptor, _ in poll.poll(timeout * 1000)}
        if self._reader in ready:
            os.read(self._reader, 4096)
        if ready - {self._reader}:
            self.session.drain()
            self._search.start_over()
        if ready:
            self._look_at[DATABASE] = 0.0

    def _room(self) -> int:
        return internals.slots(self.worker) - len(self._handed) - internals.tasks_in_hand()

    def _crowded_out(self) -> bool:
        return not self._handed and all(request.type != messages.TAKEN_TASK for request in internals.requests())

    def _loop_is_running(self) -> bool:
        """The event loop stops while the broker is down. Taking work then would only hide it from other nodes."""
        if any(time.monotonic() - since > self.settings.rescue_after for since in list(self._handed.values())):
            self._handed.clear()
            self._loop_answers = False
        if not self._loop_answers:
            internals.in_event_loop(self.worker, self._answer)
        return self._loop_answers

    def _answer(self) -> None:
        if not self._loop_answers:
            self._loop_answers = True
            self.wake()

    def _hand_over(self, found: list[Offer]) -> None:
        self._handed |= dict.fromkeys((offer.id for offer in found), time.monotonic())
        if found:
            internals.in_event_loop(self.worker, partial(self._deliver, found))

    def _deliver(self, found: list[Offer]) -> None:
        serializer = config.serializer(self.worker.app)
        for offer in found:
            try:
                if offer.id in self._handed and not self.shared_state.draining:
                    arguments = messages.pointer(self.repository.id, offer)
                    headers = messages.taken_headers(offer, messages.new_task_id())
                    internals.deliver(self.worker, headers, arguments, serializer, self.wake)
            finally:
                self._handed.pop(offer.id, None)
