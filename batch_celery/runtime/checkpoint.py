"""What a unit saves with each commit, and its successor starts from."""

from dataclasses import dataclass, field
from typing import Any

from batch_celery.model import codec, limits


@dataclass
class Checkpoint:
    state: dict[str, Any] = field(default_factory=dict)
    job_state: dict[str, list[Any]] = field(default_factory=dict)
    """Changes that merge when the step completes: `[value]` sets a key and `[]` removes it."""
    sequence: int = 0
    """Commits so far, over all executions of this work."""
    announced: int = 0
    """The unit for which `before_step` has been called."""
    settings: list[list[Any]] = field(default_factory=list)
    """The statements with which `before_step` changed the session's settings. A later owner runs them again."""
    calls: int = 0

    reader: Any = None
    writer: Any = None
    consumed: int = 0
    """Items taken from the reader, including those that could not be read."""
    has_skipped: bool = False
    skipped_items: list[str] = field(default_factory=list)
    """With `resume="start"`, digests of the items that the unit `skipped_in` has skipped."""
    skipped_in: int = 0
    first_written: list[str] = field(default_factory=list)
    """With `resume="start"`, digests of the first items that were written; see `runtime.written_again`."""
    first_length: int | None = None
    """How many items the reader gave at that time, if it had a length."""
    size: int | None = None
    """The size planned for the next chunk."""
    pinned: bool = False
    """An `idempotency_key` depends on the chunk's bounds, so a chunk that is repeated must end where it did before."""
    open_calls: list[str] = field(default_factory=list)
    """The keys of the calls with several items that the writer had made in the open chunk when the step failed."""
    keyed: bool = False
    """Stored by 0.1.0 for `pinned`. The open chunk keeps the keys that it had then, which name positions."""
    has_written: bool = False
    singly: bool = False
    """Each item is written straight after it is processed; see `runtime.single_items`."""
    checks_deferred: bool = False
    """A commit has broken a deferred constraint, so those are checked after each write."""
    alone_until: int = 0
    """Up to this position each item is a chunk of its own, because one of them rolls the whole transaction back."""
    disjoint_keys: list[list[str]] = field(default_factory=list)
    """Fields of a partition's items that its processor must leave alone; see `runtime.ordering`."""
    conflicts: int = 0
    """How often the open chunk has been dropped because others changed its rows; see `runtime.objects`."""
    repeat: dict[str, Any] = field(default_factory=dict)
    """What such a chunk had already run; see `runtime.objects.repeats`."""
    files: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the files that the step has read to their end, by path."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The same for the files that it has published."""
    extensions: dict[str, Any] = field(default_factory=dict)
    """What extensions commit with the step's data, each under a key of its own."""
    planned: bool = False
    child_params: dict[str, Any] | None = None

    @classmethod
    def load(cls, text: str | None) -> "Checkpoint":
        return cls() if text is None else cls(**codec.loads(text))

    def dump(self) -> str:
        names = {"state": "ctx.state", "job_state": "ctx.job_state"}
        parts = (
            f'"{name}":{codec.dumps(value, names.get(name) or f"The checkpoint of the {name}", limits.STATE_BYTES)}'
            for name, value in vars(self).items()
            if value != getattr(_EMPTY, name)
        )
        return f"{{{','.join(parts)}}}"


_EMPTY = Checkpoint()
