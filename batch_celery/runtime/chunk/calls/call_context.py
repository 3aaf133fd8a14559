"""The `ctx` of one call."""

import copy
import hashlib
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import sqlalchemy as sa

from batch_celery.engine.calls import count_fresh_restarts
from batch_celery.model import codec
from batch_celery.model.rates import Rate
from batch_celery.runtime.chunk.calls.call import Call
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.interruptions import Interrupted
from batch_celery.runtime.transaction.beside import refusal

_WRITE_IN_WRITER = "Return what is to be saved, and save it in the step's writer."


def key_prefix(claim: ClaimedUnit) -> str:
    """Like `ctx.step_key`, but without the partition. An item keeps its key whichever partition reads it."""
    unit, visit = claim.unit, claim.unit.visit
    # Each pass of a loop has keys of its own. A restart that runs the completed step again must not charge again.
    if visit > 1 and claim.job.steps[unit.step_name].allow_start_if_complete:
        with claim.reads.read() as connection:
            visit -= count_fresh_restarts(connection, unit)
    identity = [claim.worker.repository.id, unit.instance_id, unit.step_name, visit]
    return hashlib.sha256(codec.dumps(identity).encode()).hexdigest()[:32]


class CallContext:
    """`shared` has all that is not about this one call: it is the step's `ctx`, or a `BesideContext`."""

    def __init__(self, claim: ClaimedUnit, shared: Any, prefix: str, call: Call, *, has_turn: bool) -> None:
        self._interruptions, self._shared, self._call, self._has_turn = claim.interruptions, shared, call, has_turn
        self.idempotency_key = f"{prefix}-{call.key}"

    def __getattr__(self, name: str) -> object:
        return getattr(self._shared, name)

    @property
    def stopping(self) -> bool:
        self._call.was_told_to_stop = self._call.was_told_to_stop or self._shared.stopping
        return self._call.was_told_to_stop

    def wait_for(self, rate: Rate) -> None:
        self._shared.permits(rate).wait(self._look_up)
        self._has_turn = True

    def _look_up(self) -> None:
        if not isinstance(self._shared, BesideContext):  # Otherwise the step's own thread asks.
            self._interruptions.poll_stop()
        try:
            self._interruptions.end_wait(has_sent=self._has_turn)
        except Interrupted:
            self._call.was_told_to_stop = True
            raise


class BesideContext:
    """What other threads may use of the step's `ctx`."""

    def __init__(self, claim: ClaimedUnit, is_stopping: Callable[[], bool]) -> None:
        self._ctx, self._database, self._is_stopping = claim.ctx, claim.transaction.database, is_stopping
        self.state = _ReadOnly(claim.unit.step_name, "ctx.state", claim.checkpoint.state)
        self.job_state = _ReadOnly(claim.unit.step_name, "ctx.job_state", dict(claim.job_state()))

    def __getattr__(self, name: str) -> object:
        if name in ("connection", "session"):
            raise refusal(self._ctx.step_name, f"used ctx.{name}", f"{_WRITE_IN_WRITER} Read with read_connection().")
        if name == "_claim":
            raise refusal(self._ctx.step_name, "needs the step's transaction", "Do that part in the step's writer.")
        return getattr(self._ctx, name)

    @property
    def stopping(self) -> bool:
        return self._is_stopping()

    def read_connection(self) -> AbstractContextManager[sa.Connection]:
        return self._database.connect(lent=True)


class _ReadOnly(MutableMapping[str, Any]):
    """The values as they were when the claim began."""

    def __init__(self, step: str, name: str, values: dict[str, Any]) -> None:
        self._step, self._name, self._values = step, name, copy.deepcopy(values)
        self._given = copy.deepcopy(values)

    def __getitem__(self, key: str) -> Any:
        return self._given[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)

    def __setitem__(self, key: str, value: object) -> None:
        self._refuse()

    def __delitem__(self, key: str) -> None:
        self._refuse()

    def check(self) -> None:
        """Refuse a change within a value, such as an append to a list. It would not be saved."""
        if self._given != self._values:
            self._refuse()

    def _refuse(self) -> NoReturn:
        raise refusal(self._step, f"changed {self._name}", _WRITE_IN_WRITER)
