"""Taking database-mode units from a long queue, without starting at its head every time.

While an old snapshot is open, as under pg_dump, the index keeps an entry for each unit that has ended. A search from
the head passes them all, so a large plan would cost the square of its size.
"""

import time

from batch_celery.engine import offers
from batch_celery.engine.offers import ClaimFilter
from batch_celery.engine.repository import Repository
from batch_celery.engine.units import Offer
from batch_celery.model.settings import DATABASE

_MAX_TIME_SHARE = 0.01
"""The largest share of a node's time that searches from the head may take."""


class Search:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._last: Offer | None = None
        self._head_due = 0.0
        self.wake_in: float | None = None
        """The seconds from the last search until a sleeping unit is due."""

    def start_over(self) -> None:
        """Search from the head next time. Call this for new work, which may rank before the last unit taken."""
        self._last = None

    def take(self, claim_filter: ClaimFilter, count: int, *, listening: bool) -> list[Offer]:
        found: list[Offer] = []
        if self._last is not None and time.monotonic() < self._head_due:
            found, self.wake_in = offers.take(self._repository, claim_filter, DATABASE, count, after=self._last)
        if len(found) < count:
            found += self._from_head(claim_filter, count - len(found), listening)
        self._last = found[-1] if len(found) == count else None
        return found

    def _from_head(self, claim_filter: ClaimFilter, count: int, listening: bool) -> list[Offer]:
        settings, began = self._repository.settings, time.monotonic()
        found, self.wake_in = offers.take(self._repository, claim_filter, DATABASE, count)
        usual = settings.heartbeat_interval if listening else settings.poll_interval
        # A slow search delays the next one. The delay has a limit, since the search may only have waited for a lock.
        self._head_due = began + max(
            usual, min((time.monotonic() - began) / _MAX_TIME_SHARE, settings.unreachable_after)
        )
        return found
