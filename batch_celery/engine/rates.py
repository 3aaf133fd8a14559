"""Permits for calls under a `Rate`.

Permits are evenly spaced moments on the database's clock. A rate's row holds only the latest one that was given out.
The spacing is a little wider than the rate, so that a call may be late by that margin without crowding later ones.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from batch_celery.db.faults import is_contention
from batch_celery.engine.repository import Repository
from batch_celery.model.policies import LONG_PAUSE
from batch_celery.model.rates import Rate
from batch_celery.repository.columns import now, upsert
from batch_celery.repository.schema import NAME, required, table

rates = table(
    "batch_rate", sa.Column("name", NAME, primary_key=True), required("last_permit", sa.BigInteger), live=True
)

_MARGIN = 0.05
"""The share of `per` by which the window is widened."""
_LEAST_MARGIN = 0.025
_SHARE_FOR_STARTING = 0.4
"""A permit lapses after this share of the margin. The rest is for the request's way to the service."""
_CONNECTING = 0.05
"""Seconds that are left free after calls that may have to open a connection first. Permits taken at once share them."""
_TAKEN_AT_ONCE = 0.05
"""The most seconds' worth of permits that one statement takes, so that a high rate needs none for each call."""
_STRAIGHT_AWAY = 0.01
_LOOK_UP_EVERY = 0.5
_CLOCK_READINGS = 8
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_LATEST = sa.select(rates.c.last_permit, now()).where(rates.c.name == sa.bindparam("rate"))
# No lock is held between the two statements, so a frozen process holds up nobody.
_TAKE = rates.update().where(rates.c.name == sa.bindparam("rate"), rates.c.last_permit == sa.bindparam("seen"))


class Permits:
    """One claim's permits for one rate. Its times are those of `time.monotonic`."""

    def __init__(self, repository: Repository, rate: Rate, connections: int = 1) -> None:
        self.rate, self._repository = rate, repository
        margin = max(rate.per * _MARGIN, _LEAST_MARGIN)
        self._interval, self._validity = (rate.per + margin) / rate.calls, margin * _SHARE_FOR_STARTING
        self.next_at = 0.0
        """No permit is to be had before this time."""
        self._held: deque[float] = deque()
        self._connecting = min(connections, rate.calls) if connections > 1 else 0
        """How many more calls may have to open a connection. A single caller delays its own next call by that."""
        self._offsets: deque[float] = deque(maxlen=_CLOCK_READINGS)
        self._lead = 0.0
        """How long it takes to get a permit. One for an earlier moment would have lapsed by then."""
        self._used, self._used_at = 0, -math.inf
        """How many of the permits that were last taken have been used, and when the latest was."""
        self._lock = threading.Lock()

    def take(self) -> float | None:
        """Use a permit, and return the time by which the call must start. If none is due, come again at `next_at`."""
        with self._lock:
            while self._held and time.monotonic() > self._held[0] + self._validity:
                self._held.popleft()
            if not self._held and self.next_at - time.monotonic() <= LONG_PAUSE:
                self._repository.live.once_writable(self._reserve)
            if not self._held:
                return None
            self.next_at = self._held[0]
            if not self.next_at <= time.monotonic() <= self.next_at + self._validity:
                return None
            self._used, self._used_at = self._used + 1, time.monotonic()
            self._connecting = max(0, self._connecting - 1)
            return self._held.popleft() + self._validity

    def wait(self, look_up: Callable[[], None]) -> None:
        """Sleep until a permit is due, and use it. During a long pause `look_up` is called often, and may raise."""
        while self.take() is None:
            if (left := self.next_at - time.monotonic()) > LONG_PAUSE:
                look_up()
            time.sleep(_LOOK_UP_EVERY if left > LONG_PAUSE else max(0.0, left))

    def _reserve(self) -> None:
        """Try to get the next permits, unless they are a long pause away."""
        count = self._count_to_take()
        with self._repository.connect_live() as connection:
            latest = self._read(connection)
            while len(self._offsets) < _CLOCK_READINGS // 2:
                latest = self._read(connection)
            # Each reading makes the database's clock seem behind, by the answer's delay. So the highest is the best.
            began, offset = time.monotonic(), max(self._offsets)
            self.next_at = first = max(latest / 1e6 + self._interval - offset, began + self._lead)
            if first - began > LONG_PAUSE:
                return
            permits = [first + number * self._interval for number in range(count)]
            last = permits[-1] + offset + (_CONNECTING if self._connecting else 0)
            values = {"rate": self.rate.name, "seen": latest, "last_permit": math.ceil(last * 1e6)}
            try:
                is_ours = connection.execute(_TAKE, values).rowcount == 1
            except DBAPIError as error:
                if not is_contention(error):
                    raise
                is_ours = False
        if is_ours:
            self._held += permits
            self._used = 0
            self._lead = min(time.monotonic() - began, LONG_PAUSE / 2)
        else:
            self.next_at = began

    def _count_to_take(self) -> int:
        """A permit that lapses is lost to the whole cluster. So only a caller that keeps up gets several at once."""
        if time.monotonic() - self._used_at > _STRAIGHT_AWAY:
            return 1
        count = max(1, min(2 * self._used, math.ceil(max(_TAKEN_AT_ONCE, 4 * self._lead) / self._interval)))
        # The time that is left free must fall in the window that starts with the first of them.
        return min(count, self._connecting or count)

    def _read(self, connection: sa.Connection) -> int:
        while (row := connection.execute(_LATEST, {"rate": self.rate.name}).first()) is None:
            upsert(connection, rates, {"name": self.rate.name}, {"last_permit": 0})
        self._offsets.append((row[1] - _EPOCH) / timedelta(seconds=1) - time.monotonic())
        return int(row[0])
