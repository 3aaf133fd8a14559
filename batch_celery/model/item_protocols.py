"""What a chunk step asks of its reader and its writer.

A step works on a shallow copy of each, so `__init__` holds settings and `open` sets up everything that changes.
A checkpoint is any JSON value; dates, decimals, UUIDs and paths round-trip too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar, cast

from batch_celery.errors import DefinitionError, StepError
from batch_celery.model.context import StepContext

if TYPE_CHECKING:
    from sqlalchemy import Connection


T = TypeVar("T")


@dataclass(frozen=True)
class Param:
    """Stands for a value of the running partition or, failing that, a job parameter."""

    name: str


Late: TypeAlias = "T | Param | Callable[[StepContext], T]"
"""A value, or a way to get it once the step runs."""


def resolve(value: Late[T], ctx: StepContext) -> T:
    """Turn a `Param` or a function of `ctx` into its value. Classes and other values pass through."""
    if isinstance(value, Param):
        for source in (ctx.partition, ctx.params):
            if value.name in source:
                return cast(T, source[value.name])
        raise StepError(
            f"Step {ctx.step_name!r} needs the parameter {value.name!r}, but the launch gave "
            f"{sorted(ctx.params) or 'none'}. Launch the job with {value.name}=..."
        )
    if callable(value) and not isinstance(value, type):
        return value(ctx)
    return cast(T, value)


def is_ours(code: object) -> bool:
    """Whether a class or a function is the library's own. A user's subclass is not."""
    return getattr(code, "__module__", "").startswith("batch_celery.")


@dataclass(frozen=True)
class Origin:
    """Where an item came from. It is stored when the item is skipped."""

    source: str | None = None
    line: int | None = None
    record: str | None = None
    """The item as it stood in the source, so that it can be corrected and loaded again."""
    header: str | None = None
    """What must stand above `record` in a file of rejects."""


class BadRecord(ValueError):
    """One record cannot be read. The reader has moved past it, so it can be skipped but is never retried."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.origin = origin


class StoredPartition(NamedTuple):
    """A partition as the last execution of its step left it."""

    name: str
    values: Mapping[str, Any]
    checkpoint: Any
    """The reader's checkpoint, or None."""
    is_completed: bool


class Reader(Generic[T]):
    """A source of items that can go on from a checkpoint. Implement `open`, `read` and `checkpoint`."""

    local_files: Any = None
    """The path or paths that it reads. If this is a `Param`, a launch makes that parameter absolute."""

    calls_user_code: bool = False
    """Set by a built-in reader that calls a function with effects. Its step is then not transferable by default."""

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        """Get ready to read what follows `checkpoint`, which is None on a first start."""
        raise NotImplementedError

    def read(self) -> T | None:
        """Return the next item, or None at the end.

        Raise `BadRecord` after moving past a record that is at fault. After any other error, the reader must be
        where it was if the step retries that error, and must have moved on if the step skips it.
        """
        raise NotImplementedError

    def read_into(self, items: list[T], limit: int) -> None:
        """Append `limit` items, or fewer at the end. Those appended before an error count as read.

        Override it where reading many at once is faster.
        """
        for _ in range(limit):
            item = self.read()
            if item is None:
                return
            items.append(item)

    def checkpoint(self) -> Any:
        """Return the position after the last item read. Called once a chunk, after any `locate`."""
        raise NotImplementedError

    def before_statement(self, connection: Connection, statement: str) -> None:
        """Called before each statement of the step's code, so that the reader can notice changes to its source."""

    def locate(self, index: int) -> Origin | None:
        """Say where an item came from. `index` counts the items delivered since `checkpoint` or `open`, from 0."""
        return None

    def key_of(self, index: int) -> object:
        """Return what names that item for good and no other has, such as a row's primary key. `ForEach` asks for it."""
        return None

    def progress(self) -> float | None:
        """Return the share of the input that has been read, from 0 to 1, if it is known."""
        return None

    def partitions(self, ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, Any]]:
        """Split the input into about `grid_size` parts, without `open`. Each value becomes a `ctx.partition`."""
        raise DefinitionError(
            f"{type(self).__name__} cannot split its input, so step {ctx.step_name!r} needs a partitioner: "
            "Partitioned(step, partitioner=...)."
        )

    def partition_keys(self, ctx: StepContext, partition: Mapping[str, Any]) -> Sequence[Sequence[str]]:
        """Name the groups of fields whose values never occur in two partitions. Called without `open`.

        `partition` holds the values of one partition of the plan, which show how the input was cut.
        """
        return []

    def key_collations(self, ctx: StepContext, partition: Mapping[str, Any]) -> Mapping[str, str]:
        """For fields of `partition_keys`, name the collation whose equal texts are all in the same partition."""
        return {}

    def files_read(self) -> Mapping[str, str]:
        """Return the fingerprint of each input file, by its absolute path. Called after the last item."""
        return {}

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        """Return the present fingerprint of one of the `files_read`, if it has changed. Called without `open`.

        A restart asks this only about a name that is no local path, such as a URL.
        """
        return None

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> Mapping[str, Any]:
        """Return new checkpoints, by partition name, if their files have changed. Called on a restart, without `open`.

        `partitions` are all those that share a file, or else a completed one whose `files_read` have changed.
        A completed partition that gets a checkpoint runs again, from there.
        """
        return {}

    def close(self) -> None:
        """Release what `open` took. Called however the step ends, even when `open` raised."""


class BatchReader(Reader[Any]):
    """A reader of whole batches, such as Arrow's: anything with `len()` and slicing, whose rows are the items.

    The processor takes and returns a batch, and the writer takes one. `locate` counts rows.
    """

    def read_batch(self, limit: int) -> Any | None:
        """Return up to about `limit` rows, or None at the end.

        At a bad record, return the rows before it and raise `BadRecord` on the next call.
        """
        raise NotImplementedError


class Writer(Generic[T]):
    """A destination for items. One that writes only through `ctx.connection` needs just `open` and `write`."""

    sql_only: bool = False
    """True if a rollback undoes all that `write` does. A bad item is then found by halving the chunk."""

    calls_user_code: bool = False
    """Set by a built-in writer that calls a function with effects. Its step is then not transferable by default."""

    merges: bool = False
    """True if a partitioned step is to call `merge_parts` once all of its partitions have completed."""

    def upsert_keys(self, ctx: StepContext) -> Sequence[Sequence[str]]:
        """Name the key fields of each table in which a later item replaces an earlier one. Called without `open`.

        Partitions run in order unless they cannot share such a key. Give an empty key if its fields are not known.
        """
        return []

    def key_collations(self, ctx: StepContext) -> Sequence[tuple[str, str]]:
        """Name each field of the `upsert_keys` in which different texts can be equal, with its collation."""
        return []

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        """Get ready to write, dropping whatever was written after `checkpoint` (None on a first start)."""

    def write(self, items: Sequence[T]) -> None:
        """Write the items, of which there is at least one. Ask `ctx` for its connection on every call."""
        raise NotImplementedError

    def checkpoint(self) -> Any:
        """Return the position after the last item written. Called around every `write`, so keep it cheap."""
        return None

    def rewind(self, checkpoint: Any) -> None:
        """Drop what was written after `checkpoint`, because a `write` failed and will be tried again."""

    def flush(self) -> None:
        """Make everything written durable. Called just before each commit."""

    def before_finish(self) -> None:
        """Do the slow part of `finish`, which runs inside a transaction. Change nothing that `checkpoint` returns."""

    def finish(self) -> None:
        """Publish the output. Called after the last chunk's commit, and again if a crash follows."""

    def files_written(self) -> Mapping[str, str]:
        """Return the fingerprint of each output file, by its absolute path. Called after `finish` or `merge_parts`."""
        return {}

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        """As `Reader.changed_file`, for the `files_written`."""
        return None

    def merge_parts(self, ctx: StepContext, parts: Mapping[str, Any], merged: Any) -> Any:
        """Publish one output from `parts`, the last checkpoint of each partition in order. Called without `open`.

        The result is committed. If this is called again, after a crash or on a restart, it comes back as `merged`.
        """

    def remove_parts(self) -> None:
        """Called after `merge_parts`, once its result has been committed."""

    def close(self) -> None:
        """Release what `open` took. Called however the step ends, even when `open` raised."""
