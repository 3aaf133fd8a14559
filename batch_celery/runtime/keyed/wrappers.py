"""What readers that wrap another one share."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from batch_celery.errors import InputError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord, Origin, Reader, StoredPartition, is_ours
from batch_celery.model.keys import Peeking, Unreadable

if TYPE_CHECKING:
    from sqlalchemy import Connection


class Wrapper(Reader[Any]):
    """Passes on to `reader` all that does not depend on which items come out."""

    def __init__(self, reader: Reader[Any]) -> None:
        self.reader = reader
        self.local_files = reader.local_files
        self.calls_user_code = reader.calls_user_code or not is_ours(type(reader))
        self.loads_on_demand = getattr(reader, "loads_on_demand", False)

    def __copy__(self) -> Wrapper:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), reader=copy.copy(self.reader))
        return clone

    def read(self) -> Any:
        items: list[Any] = []
        self.read_into(items, 1)
        return items[0] if items else None

    def before_statement(self, connection: Connection, statement: str) -> None:
        self.reader.before_statement(connection, statement)

    def progress(self) -> float | None:
        return self.reader.progress()

    def files_read(self) -> Mapping[str, str]:
        return self.reader.files_read()

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        return self.reader.changed_file(ctx, name, fingerprint)

    def replan(self, ctx: StepContext, partitions: Sequence[StoredPartition]) -> Mapping[str, Any]:
        if type(self.reader).replan is Reader.replan:
            raise InputError(f"A file has changed since partition {partitions[0].name!r} read it. Put it back.")
        return self.reader.replan(ctx, partitions)

    def close(self) -> None:
        self.reader.close()


def innermost(reader: object) -> object:
    return innermost(reader.reader) if isinstance(reader, Wrapper) else reader


class Lookahead(Wrapper, Peeking[Any]):
    """Lets any reader peek. It takes a checkpoint before each read, and so reads one item at a time."""

    def open(self, ctx: StepContext, checkpoint: object) -> None:
        self._ahead: list[Any] | None = None
        self._origins: list[Origin | None] = []
        self._keys: list[object] = []
        self.reader.open(ctx, checkpoint)

    def peek(self) -> Sequence[Any]:
        if self._ahead is None:
            self._before = copy.deepcopy(self.reader.checkpoint())
            items: list[Any] = []
            try:
                self.reader.read_into(items, 1)
                self._origin = self.reader.locate(0) if items else None
                self._key = self.reader.key_of(0) if items else None
            except BadRecord as error:
                items = [Unreadable(error)]
            except Exception as error:
                if self.reader.checkpoint() != self._before:
                    raise InputError(
                        f"{type(self.reader).__name__} moved past a record and raised {error!r:.200}. With Grouped "
                        "or by=, a reader must raise BadRecord for that."
                    ) from error
                raise
            self._ahead = items
        return self._ahead

    def read_into(self, items: list[Any], limit: int) -> None:
        for _ in range(limit):
            if not (ahead := self.peek()):
                return
            self._ahead = None
            if isinstance(ahead[0], Unreadable):
                raise ahead[0].error
            items += ahead
            self._origins.append(self._origin)
            self._keys.append(self._key)

    def checkpoint(self) -> object:
        self._origins, self._keys = [], []
        now = self.reader.checkpoint()  # The reader may check the chunk's writes in this call.
        return self._before if self._ahead else now

    def locate(self, index: int) -> Origin | None:
        return self._origins[index]

    def key_of(self, index: int) -> object:
        return self._keys[index]
