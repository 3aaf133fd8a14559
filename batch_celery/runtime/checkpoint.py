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
    calls: int = 0

    reader: Any = None
    writer: Any = None
    consumed: int = 0
    """Items taken from the reader, including those that could not be read."""
    has_skipped: bool = False
    size: int | None = None
    """The size planned for the next chunk."""
    keyed: bool = False
    """User code relies on `idempotency_key`, so a chunk that is repeated must end where it did before."""
    has_written: bool = False
    singly: bool = False
    """Each item is written straight after it is processed; see `runtime.single_items`."""
    files: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the files that the step has read to their end, by path."""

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
