"""Feeds a worker's pool from the database."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from batch_celery.db import connections
from batch_celery.db.faults import Busy
from batch_celery.db.listening import ListeningSession
from batch_celery.dispatch import config, messages
from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.dispatch.internals import celery_request, celery_worker
from batch_celery.dispatch.internals.celery_worker import Worker
from batch_celery.dispatch.shared_state import SharedState
from batch_celery.dispatch.wakeup import WakeupPipe
from batch_celery.dispatch.worker.broker_watch import BrokerWatch
from batch_celery.dispatch.worker.search import Search
from batch_celery.engine import errands, offers, sleeping
from batch_celery.engine.offers import ClaimFilter
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Offer
from batch_celery.model.settings import BROKER, DATABASE

_SLOT_CHECK = 0.05
_BROKER_QUIET = 1.0


class Poller:
    """Takes database-mode units as slots come free, and broker-mode units whose messages are overdue.

    So no message has to be published twice. One that is lost, or stuck in a busy worker, only delays its unit.
    """

    def __init__(
        self,
        worker: Worker,
        repository: Repository,
        shared_state: SharedState,
        session: ListeningSession,
        claim_filter: Callable[[], ClaimFilter],
        broker: BrokerWatch,
        *,
        steps_rank_last: bool,
    ) -> None:
        self.worker, self.repository, self.shared_state, self.session = worker, repository, shared_state, session
        self.claim_filter, self.broker, self.settings = claim_filter, broker, repository.settings
        self.loop = BackgroundLoop(
            "search for work", self._work, wait_after_error=min(1.0, self.settings.heartbeat_interval)
        )
        self.last_message_at = float("-inf")
        """When a unit last came through the broker."""
        self._wakeup = WakeupPipe()
        self._look_at = {BROKER: 0.0, DATABASE: 0.0}
        """When to look next, for each handler. BROKER is first, or database-mode units could take every slot."""
        self._wake_at = math.inf
        """When the first sleeping unit is due, as of the last search."""
        self._woke_none_at = -math.inf
        self._search = Search(repository)
        self._submitted: dict[int, float] = {}
        """The units on their way to the event loop, and since when."""
        self._loop_answers = False
        self._had_free_slot_at = time.monotonic()
        self._steps_rank_last = steps_rank_last
        self._is_behind = False
        """Whether units are overdue because the broker ranks them behind the user's own tasks, which keep coming."""

    @property
    def is_stuck(self) -> bool:
        """Whether no poll has ended recently. Time spent waiting to give a unit to a full pool does not count."""
        if self._submitted and celery_worker.pool_blocks_consumer(self.worker):
            self.loop.worked_at = time.monotonic()
        # The wait between two polls lasts up to a heartbeat interval or a poll interval.
        return time.monotonic() - self.loop.worked_at > self.settings.unreachable_after + self.settings.poll_interval

    def wake(self, *_: object, **__: object) -> None:
        """Look for work now. This ignores its arguments, since it also serves as a task's acknowledgement."""
        self._wakeup.wake()

    def stop(self) -> None:
        self.loop.stop(self.wake)
        self.session.close()

    def _work(self) -> float:
        node_id = self.shared_state.node_id
        if not node_id:  # Until the node has joined, only the joining thread may use the session.
            return self.settings.poll_interval
        connections.owner.set(node_id)
        was_listening, listening = self.session.pid is not None, self.session.open()
        if listening and not was_listening:
            self._look_at[DATABASE] = 0.0
            self._search.start_over()
        if self.shared_state.draining:
            # A signal does not interrupt the event loop, which would notice the shutdown only at its next timer.
            celery_worker.in_event_loop(self.worker, lambda: None)
        may_take = self.shared_state.reason_to_leave(node_id, self.settings.unreachable_after) is None
        may_take = may_take and self.broker.answers and self._loop_is_running()
        self._wait(self._take(listening=listening) if may_take else self.settings.poll_interval, listening=listening)
        return 0.0

    def _take(self, *, listening: bool) -> float:
        """Fill the free slots, and return how long to wait before looking again."""
        moment = time.monotonic()
        if is_alarm_stale := moment >= self._wake_at:
            self._wake_sleepers()
        if self._free_slots() <= 0 and (self.shared_state.take_sleeper_note() or is_alarm_stale):
            # No search will set the alarm while the broker keeps the pool full.
            self._set_alarm(sleeping.wake_in(self.repository))
        if self._free_slots() > 0:
            self._had_free_slot_at = moment
        elif moment - self._had_free_slot_at > 2 * self.settings.rescue_after and self._has_no_taken_unit():
            # The user's own tasks may never leave a slot free, so now and then a unit joins their queue.
            self._had_free_slot_at = moment
            self._take_overdue()
            found, wake_in = offers.take(self.repository, self.claim_filter(), DATABASE, 1)
            self._submit(found)
            self._set_alarm(wake_in)
        elif self._is_behind and self._has_no_taken_unit():
            self._take_overdue()
        elif moment - self._had_free_slot_at > 2 * self.settings.rescue_after and self._may_queue_errand():
            # A taken unit may run for hours, while the broker keeps the other slots full.
            self._had_free_slot_at = moment
            found, wake_in = offers.take(self.repository, self.claim_filter(), DATABASE, 1, offers.Start.ERRANDS)
            self._submit(found)
            self._set_alarm(wake_in)

        long_interval = min(self.settings.heartbeat_interval, self.settings.rescue_after)
        for handler, due in self._look_at.items():
            if moment < due or (free := self._free_slots()) <= 0:
                continue
            # While messages keep arriving, those of overdue units are probably just late. So take only the oldest
            # unit, whose message is the most likely to be lost.
            messages_arrive = handler == BROKER and moment - self.last_message_at <= _BROKER_QUIET
            if handler == DATABASE:
                found = self._search.take(self.claim_filter(), free, listening=listening)
                wake_in = self._search.wake_in
            else:
                count = 1 if messages_arrive else free
                found, wake_in = offers.take(self.repository, self.claim_filter(), handler, count)
            self._submit(found)
            self._set_alarm(wake_in)
            if messages_arrive or len(found) < free:
                polls = handler == DATABASE and not listening
                self._look_at[handler] = moment + (self.settings.poll_interval if polls else long_interval)
        # Nothing tells us when one of the user's own tasks ends, so a full pool is checked often.
        next_look = min(*self._look_at.values(), self._wake_at)
        return max(next_look - time.monotonic(), 0.0 if self._free_slots() > 0 else _SLOT_CHECK)

    def _set_alarm(self, wake_in: float | None) -> None:
        # A unit that is due may be locked, as when another node is waking it. That must not make this node spin.
        soonest = self._woke_none_at + _SLOT_CHECK
        self._wake_at = math.inf if wake_in is None else max(time.monotonic() + wake_in, soonest)

    def _wake_sleepers(self) -> None:
        woken = 0
        with suppress(Busy):
            woken = sleeping.wake_due(self.repository)
        if not woken:
            self._woke_none_at = time.monotonic()
        # The next search sets the alarm again. It starts at the head, since the units that woke are old ones.
        self._wake_at, self._look_at[DATABASE] = math.inf, 0.0
        self._search.start_over()

    def _take_overdue(self) -> None:
        found = offers.take(self.repository, self.claim_filter(), BROKER, 1).offers
        self._submit(found)
        self._is_behind = self._steps_rank_last and bool(found)

    def _wait(self, timeout: float, *, listening: bool) -> None:
        woken, notified = self._wakeup.wait(timeout, self.session if listening else None)
        if notified:
            self._search.start_over()
        if woken or notified:
            self._look_at[DATABASE] = 0.0

    def _free_slots(self) -> int:
        return celery_worker.slots(self.worker) - len(self._submitted) - celery_worker.reserved_count()

    def _has_no_taken_unit(self) -> bool:
        """Whether no unit that the poller took is running or waiting in this worker."""
        return not self._submitted and all(request.type != messages.POLLED_TASK for request in celery_request.current())

    def _may_queue_errand(self) -> bool:
        """Whether this worker has any errand's code, and no unit that the poller took is waiting for a slot."""
        if self._submitted or errands.QUEUE not in self.claim_filter().queues:
            return False
        return all(request.type != messages.POLLED_TASK or request.worker_pid for request in celery_request.current())

    def _loop_is_running(self) -> bool:
        """The event loop stops while the broker is down. Taking work then would only hide it from other nodes."""
        if any(time.monotonic() - since > self.settings.rescue_after for since in list(self._submitted.values())):
            self._submitted.clear()
            self._loop_answers = False
        if not self._loop_answers:
            celery_worker.in_event_loop(self.worker, self._mark_loop_running)
        return self._loop_answers

    def _mark_loop_running(self) -> None:
        if not self._loop_answers:
            self._loop_answers = True
            self.wake()

    def _submit(self, found: list[Offer]) -> None:
        self._submitted |= dict.fromkeys((offer.id for offer in found), time.monotonic())
        if found:
            celery_worker.in_event_loop(self.worker, partial(self._deliver, found))

    def _deliver(self, found: list[Offer]) -> None:
        serializer = config.serializer(self.worker.app)
        for offer in found:
            try:
                if offer.id in self._submitted and not self.shared_state.draining:
                    arguments = messages.pointer(self.repository.id, offer)
                    headers = messages.polled_headers(offer, messages.new_task_id())
                    celery_worker.deliver(self.worker, headers, arguments, serializer, self.wake)
            finally:
                self._submitted.pop(offer.id, None)
