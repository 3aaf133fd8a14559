"""Telling a slow statement from a connection that has gone silent, by asking the server over a new connection."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto

from batch_celery.model.raising import contextmanager
from batch_celery.model.settings import Settings

_deadline: ContextVar[float] = ContextVar("batch_deadline", default=math.inf)


def time_limit(seconds: float) -> AbstractContextManager[None]:
    """Give up any wait on a database server that lasts past this time, even if the server is working."""
    return _until(min(_deadline.get(), time.monotonic() + seconds))


def no_time_limit() -> AbstractContextManager[None]:
    """For work that must not be cut off halfway, whatever its caller's limit."""
    return _until(math.inf)


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def time_left() -> float:
    return _deadline.get() - time.monotonic()


@dataclass(frozen=True)
class Bounds:
    ask_after: float
    """The silence after which the server is asked about a connection, and the pause before it is asked again."""
    answer_within: float
    """The time for a new connection, or for such a question."""
    give_up_after: float
    """For how long the server itself may be out of reach."""

    @classmethod
    def of(cls, settings: Settings) -> "Bounds":
        # However short the intervals are, a busy machine needs a moment to connect.
        answer_within = max(settings.unreachable_after, 3)
        return cls(answer_within / 2, answer_within, max(settings.remove_after, answer_within))


class Answer(Enum):
    WORKING = auto()
    NOT_WORKING = auto()
    """The session is waiting for its client, or is gone."""
    NONE = auto()
    """The server could not be asked."""


class Silence:
    """The time since a waiting connection last sent or received anything."""

    def __init__(self, bounds: Bounds, ask: Callable[[], Answer]) -> None:
        self._bounds, self._ask = bounds, ask
        self._began = self._asked = self._confirmed = time.monotonic()
        self._answer = Answer.WORKING
        self._reason: str | None = None

    def reason_to_give_up(self) -> str | None:
        """Call this several times a second."""
        if time_left() <= 0:
            return "the server did not answer in time"
        if self._reason is None and time.monotonic() - self._asked >= self._bounds.ask_after:
            # Give up only at the next call, since the statement's result may have arrived while we were asking.
            self._reason = self._judge()
            return None
        return self._reason

    def _judge(self) -> str | None:
        earlier, self._answer = self._answer, self._ask()
        self._asked = time.monotonic()
        silent = f"the connection was silent for {self._asked - self._began:.0f} s"
        if self._answer is Answer.WORKING:
            self._confirmed = self._asked
        # It takes two such answers in a row, since a statement that has only just ended looks the same.
        elif self._answer is earlier is Answer.NOT_WORKING:
            return f"{silent}, and the server was not working for it"
        elif self._answer is not Answer.NOT_WORKING and self._asked - self._confirmed >= self._bounds.give_up_after:
            return f"{silent}, and the server could not be asked why"
        return None
