"""One item's call, from the read to the commit."""

import inspect
from dataclasses import dataclass

from batch_celery.engine.calls import State, StoredCall
from batch_celery.engine.units import Unit
from batch_celery.errors import StepError
from batch_celery.model import codec
from batch_celery.model.for_each import ForEach
from batch_celery.model.item_protocols import Origin
from batch_celery.model.steps import Repeat
from batch_celery.model.stored import Format
from batch_celery.model.waits import Wait
from batch_celery.runtime.chunk.calls import records
from batch_celery.runtime.chunk.fault_policy import Rejected, place_of
from batch_celery.runtime.undo.snapshots import Snapshot

_DATA = Format("call")


@dataclass(eq=False)
class Call:
    item: object
    position: int
    origin: Origin | None
    key: str = ""
    identity: str = ""
    """A digest of what tells the item from another with the same key."""
    state: str = State.OPEN
    """It is DONE only for an item that has come again, and is passed over."""
    data: str | None = None
    """The result, as it is stored."""
    has_returned: bool = False
    error: BaseException | None = None
    """The call's own thread sets this or `has_returned`. Only the step's thread changes `state`."""
    skip: Rejected | None = None
    """Set until the skip is committed."""
    retries: int = 0
    due: float = 0.0
    """When its next retry may start, by `time.monotonic`."""
    unsaved_since: float | None = None
    was_told_to_stop: bool = False
    as_read: Snapshot | None = None

    @classmethod
    def without_item(cls, row: StoredCall) -> "Call":
        """A call that has returned, for an item that has left the input since."""
        position = 0 if row.data is None else _DATA.open(codec.loads(row.data))["position"]
        return cls(None, position, None, row.item_key, row.item, row.state, row.data)

    @property
    def place(self) -> str:
        return place_of(self.origin, self.position)

    @property
    def result(self) -> object:
        """It is always read from its stored form, so the writer gets the same value before a restart as after one."""
        return None if self.data is None else records.unpack(_DATA.open(codec.loads(self.data))["result"])

    def note_result(self, step: ForEach, result: object) -> None:
        """Take what the function returned. A call that saw `ctx.stopping` and returned None stays open."""
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise StepError(f"The function of step {step.name!r} gave a generator, which nothing would run.")
        if isinstance(result, Wait | Repeat):
            raise StepError(
                f"The function of step {step.name!r} returned {result!r}, which only a tasklet may. To call it again "
                "later, raise an error that the step's Retry names. To pause the whole step, give it a throttle=."
            )
        if result is None and self.was_told_to_stop:
            return
        if step.has_writer and result is not None:
            result = self._storable(step, result)
        self.data = codec.dumps(_DATA.stamp({"result": result if step.has_writer else None, "position": self.position}))
        self.has_returned = True

    def _storable(self, step: ForEach, result: object) -> object:
        try:
            codec.to_plain(packed := records.pack(result), "it")
        except Exception as error:  # The call has had its effect, so no Retry or Skip may see this.
            problem = "it refers to itself." if isinstance(error, RecursionError) else str(error)
            raise StepError(
                f"The result of a call of step {step.name!r} is stored until the writer has it, but {problem} Return "
                f"a dict of what the writer needs, then restart. The call{self.place} is then made again, with the "
                "same key."
            ) from None
        return packed

    def stored(self, unit: Unit, resumes_at: float) -> StoredCall:
        """Its row while its chunk is open. A pause is counted from `resumes_at`, so that no clock need agree."""
        data = self.data
        if self.state == State.OPEN:
            pause = max(0.0, self.due - resumes_at)
            data = codec.dumps(_DATA.stamp({"unit": unit.id, "retries": self.retries, "pause": pause}))
        return StoredCall(self.key, unit.partition_name, self.identity, self.state, data)

    def restore(self, row: StoredCall, unit: Unit, now: float) -> None:
        self.state = row.state
        if row.state != State.OPEN:
            self.data = row.data
        # A restart has another unit, and renews the retries.
        elif row.data is not None and (data := _DATA.open(codec.loads(row.data)))["unit"] == unit.id:
            self.retries, self.due = data["retries"], now + data["pause"]
