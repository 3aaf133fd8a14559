"""What a unit saves with each commit, and what its next owner starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batch_celery.model import codec, limits
from batch_celery.model.params import CheckedParams
from batch_celery.model.stored import Key, RecordFormat


@dataclass
class Checkpoint:
    """A new field needs a key in `FORMAT`, below."""

    # Every kind of step.
    state: dict[str, Any] = field(default_factory=dict)
    """`ctx.state`."""
    job_state: dict[str, list[Any]] = field(default_factory=dict)
    """Changes that merge when the step completes: `[value]` sets a key and `[]` removes it."""
    sequence: int = 0
    """Commits so far, over all executions of this work."""
    before_step_unit: int = 0
    """The id of the unit for which `before_step` has been called."""
    settings: list[list[Any]] = field(default_factory=list)
    """The statements with which `before_step` changed the session's settings. A later owner runs them again."""
    extensions: dict[str, Any] = field(default_factory=dict)
    """What extensions commit with the step's data, each under a key of its own."""

    # Tasklets, partitioned steps and job steps have these.
    calls: int = 0
    """How often the tasklet has got a new idempotency key, as it does with REPEAT."""
    waited_with_key: bool = False
    """A call has used the present key, and has returned a Wait; see `call_keys`."""
    planned: bool = False
    """The plan of partitions is stored, so a restart does not call the partitioner again."""
    child_params: dict[str, Any] | None = None
    """The parameters of the child job, as `dump_child_params` gives them."""

    # Chunk steps: how far they have come.
    reader: Any = None
    writer: Any = None
    consumed: int = 0
    """Items taken from the reader, including those that could not be read."""
    size: int | None = None
    """The size planned for the next chunk."""
    has_skipped: bool = False
    has_written: bool = False
    files: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the files that the step has read to their end, by path."""
    outputs: dict[str, str] = field(default_factory=dict)
    """The fingerprints of the files that the step has published, by path."""

    # Chunk steps: what their progress and time left go by; see `chunk.progress`.
    total: int | None = None
    """What `total=` gave."""
    waited: float = 0.0
    """The seconds of all waits since the last chunk. They count as one wait."""
    longest_wait: float = 0.0

    # Chunk steps with resume="start"; see `chunk.fault_policy` and `chunk.written_again`.
    skipped_items: list[str] = field(default_factory=list)
    """Digests of the items that the unit with the id `skipped_in` has skipped."""
    skipped_in: int = 0
    first_written: list[str] = field(default_factory=list)
    """Digests of the first items that the step wrote."""
    first_length: int | None = None
    """How many items the reader had at that time, if it had a length."""

    # Chunk steps that use ctx.idempotency_key; see `chunk.idempotency`.
    pinned: bool = False
    """A key depends on the chunk's bounds, so a chunk that is repeated must end where it did before."""
    open_calls: list[str] = field(default_factory=list)
    """The keys under which the writer had been given several items at once, in the chunk in which the step failed."""
    has_position_keys: bool = False
    """Version 0.1.0 stored this in place of `pinned`. Its keys name positions, and the open chunk keeps them."""

    # Chunk steps that have met a problem, and work more carefully since.
    item_by_item: bool = False
    """Each item is written straight after it is processed; see `chunk.single_items`."""
    checks_deferred: bool = False
    """A commit has broken a deferred constraint, so those constraints are checked after each write."""
    alone_until: int = 0
    """Up to this position each item is a chunk of its own, because one of them rolls the whole transaction back."""
    conflicts: int = 0
    """How often the open chunk has been dropped because others changed its rows; see `chunk.repeats`."""
    repeat: dict[str, Any] = field(default_factory=dict)
    """Which user code had already run for such a chunk."""

    # Chunk steps that have stepped aside for a retry's pause; see `chunk.fault_policy`.
    retried: dict[str, int] = field(default_factory=dict)
    """How often the unit with the id `retried_in` has retried each piece of work."""
    retried_in: int = 0

    # Partitions of a chunk step.
    disjoint_keys: list[list[str]] = field(default_factory=list)
    """The fields of the items that the processor must not change; see `ordering`."""

    @classmethod
    def load(cls, text: str | None) -> "Checkpoint":
        """Raises SchemaMismatch for a checkpoint that only a later release can read."""
        return cls() if text is None else cls(**FORMAT.load(codec.loads(text)))

    def dump(self) -> str:
        # Each key is encoded by itself, so that the size limit applies to it and an error can name it.
        parts = (
            f'"{key}":{codec.dumps(value, _USER_NAMES.get(key) or f"The checkpoint of the {key}", limits.STATE_BYTES)}'
            for key, value in FORMAT.dump(self).items()
        )
        return f"{{{','.join(parts)}}}"


_USER_NAMES = {"state": "ctx.state", "job_state": "ctx.job_state"}

# The package `queries` reads "state", "reader", "files" and "outputs" too.
FORMAT = RecordFormat(
    "checkpoint",
    keys={
        "state": Key("state", {}),
        "job_state": Key("job_state", {}),
        "sequence": Key("sequence", 0),
        "announced": Key("before_step_unit", 0),
        "settings": Key("settings", []),
        "extensions": Key("extensions", {}),
        "calls": Key("calls", 0),
        "waited_with_key": Key("waited_with_key", False),
        "planned": Key("planned", False),
        "child_params": Key("child_params", None),
        "reader": Key("reader", None),
        "writer": Key("writer", None),
        "consumed": Key("consumed", 0),
        "size": Key("size", None),
        "has_skipped": Key("has_skipped", False),
        "has_written": Key("has_written", False),
        "files": Key("files", {}),
        "outputs": Key("outputs", {}),
        "total": Key("total", None),
        "waited": Key("waited", 0.0),
        "longest_wait": Key("longest_wait", 0.0),
        "skipped_items": Key("skipped_items", []),
        "skipped_in": Key("skipped_in", 0),
        "first_written": Key("first_written", []),
        "first_length": Key("first_length", None),
        "pinned": Key("pinned", False),
        "open_calls": Key("open_calls", []),
        "keyed": Key("has_position_keys", False),
        "singly": Key("item_by_item", False),
        "checks_deferred": Key("checks_deferred", False),
        "alone_until": Key("alone_until", 0),
        "conflicts": Key("conflicts", 0),
        "repeat": Key("repeat", {}),
        "retried": Key("retried", {}),
        "retried_in": Key("retried_in", 0),
        "disjoint_keys": Key("disjoint_keys", []),
    },
)

_CHILD_PARAMS = RecordFormat(
    "set of parameters for a child job",
    keys={"values": Key("values"), "identifying": Key("identifying"), "omitted": Key("omitted", [])},
)


def dump_child_params(params: CheckedParams) -> dict[str, Any]:
    return _CHILD_PARAMS.dump(params)


def load_child_params(stored: Mapping[str, Any]) -> CheckedParams:
    return CheckedParams(**_CHILD_PARAMS.load(stored))
