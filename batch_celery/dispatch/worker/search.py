"""Which database-mode units a node takes next.

Within a priority it goes round the turns: first the units that are not partitions, then each execution's partitions.

It stays with one turn for a while, and goes on after the last unit that it took. While an old snapshot is open, as
under pg_dump, the index keeps an entry for each unit that has ended. The first search of a turn passes them all, so
starting there every time would make a large plan cost the square of its size.
"""

import time

from batch_celery.engine import offers
from batch_celery.engine.offers import ClaimFilter, Start
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Offer
from batch_celery.model.settings import DATABASE

_MAX_TIME_SHARE = 0.01
"""The largest share of a node's time that starting new turns may take."""


class Search:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._last: Offer | None = None
        self._turn_ends = 0.0
        self.wake_in: float | None = None
        """The seconds from the last search until a sleeping unit is due."""

    def start_over(self) -> None:
        """End the present turn. Call this for new work, which may rank before the last unit taken."""
        self._turn_ends = 0.0

    def take(self, claim_filter: ClaimFilter, count: int, *, listening: bool) -> list[Offer]:
        found: list[Offer] = []
        if self._last is not None and time.monotonic() < self._turn_ends:
            found = self._take(claim_filter, count, Start.SAME_TURN)
        if len(found) < count:
            found += self._start_turn(claim_filter, count - len(found), listening)
        if len(found) < count:
            self._last = None
        elif self._last is not None and found[-1].priority > self._last.priority and found[-1].partition_name is None:
            self._turn_ends = 0.0  # An urgent step came in between. The round goes on from where it was.
        else:
            self._last = found[-1]
        return found

    def _start_turn(self, claim_filter: ClaimFilter, count: int, listening: bool) -> list[Offer]:
        settings, last, began = self._repository.settings, self._last, time.monotonic()
        found = [] if last is None else self._take(claim_filter, count, Start.NEXT_TURN)
        if len(found) < count:
            found += self._take(claim_filter, count - len(found), Start.HEAD)
        # If the round has led back to the same turn, nothing else is ready. A listening node is told when that changes.
        is_alone = last is not None and all(offer.turn == last.turn for offer in found)
        usual = settings.heartbeat_interval if listening and is_alone else settings.poll_interval
        # A slow search delays the next one. The delay has a limit, since the search may only have waited for a lock.
        slow = min((time.monotonic() - began) / _MAX_TIME_SHARE, settings.unreachable_after)
        self._turn_ends = began + max(usual, slow)
        return found

    def _take(self, claim_filter: ClaimFilter, count: int, start: Start) -> list[Offer]:
        found, self.wake_in = offers.take(self._repository, claim_filter, DATABASE, count, start, self._last)
        return found
