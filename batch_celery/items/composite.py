"""Writers made of other writers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeAlias

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.mappings import as_rows
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Writer, is_ours
from batch_celery.runtime.chunk.adapters import FunctionWriter

AnyWriter: TypeAlias = "Writer[Any] | Callable[[Any, StepContext], object]"


class _Composite(Writer[Any]):
    """Passes the whole protocol on to its children. Their checkpoints are stored under their names."""

    def __init__(self, writers: Mapping[str, AnyWriter]) -> None:
        if not writers:
            raise DefinitionError(f"{type(self).__name__} needs at least one writer.")
        for writer in writers.values():
            if isinstance(writer, type) or not (isinstance(writer, Writer) or callable(writer)):
                raise DefinitionError(f"{type(self).__name__} takes Writers or fn(items, ctx), not {writer!r}.")
        self.writers = {name: w if isinstance(w, Writer) else FunctionWriter(w) for name, w in writers.items()}
        self.sql_only = all(writer.sql_only for writer in self.writers.values())
        self.calls_user_code = any(w.calls_user_code or not is_ours(type(w)) for w in self.writers.values())
        self.merges = any(writer.merges for writer in self.writers.values())
        self._opened: dict[str, Writer[Any]] = {}

    def upsert_keys(self, ctx: StepContext) -> Sequence[Sequence[str]]:
        return [key for writer in self.writers.values() for key in writer.upsert_keys(ctx)]

    def key_collations(self, ctx: StepContext) -> Sequence[tuple[str, str]]:
        return [each for writer in self.writers.values() for each in writer.key_collations(ctx)]

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        self._opened = {}
        saved = checkpoint or {}
        if gone := sorted(saved.keys() - self.writers.keys()):
            raise StepError(
                f"Step {ctx.step_name!r} has unfinished output from the writers {gone}, which its "
                f"{type(self).__name__} no longer has in that place. Put them back, then restart."
            )
        for name, writer in self.writers.items():
            self._opened[name] = copy.copy(writer)
            self._opened[name].open(ctx, saved.get(name))
            if checkpoint is not None and name not in saved and self._opened[name].checkpoint() is not None:
                raise StepError(
                    f"Step {ctx.step_name!r} began without writer {name} of its {type(self).__name__}, whose output "
                    "would lack the items so far. Take it out until this instance has completed, then restart."
                )

    def checkpoint(self) -> dict[str, object]:
        positions = {name: writer.checkpoint() for name, writer in self._opened.items()}
        return {name: position for name, position in positions.items() if position is not None}

    def rewind(self, checkpoint: Mapping[str, object]) -> None:
        for name, writer in self._opened.items():
            writer.rewind(checkpoint.get(name))

    def flush(self) -> None:
        for writer in self._opened.values():
            writer.flush()

    def before_finish(self) -> None:
        for writer in self._opened.values():
            writer.before_finish()

    def merge_parts(self, ctx: StepContext, parts: Mapping[str, Any], merged: Any) -> dict[str, object]:
        self._opened, results = {name: copy.copy(writer) for name, writer in self.writers.items() if writer.merges}, {}
        for name, writer in self._opened.items():
            own = {partition: (part or {}).get(name) for partition, part in parts.items()}
            results[name] = writer.merge_parts(ctx, own, (merged or {}).get(name))
        return results

    def remove_parts(self) -> None:
        for writer in self._opened.values():
            writer.remove_parts()

    def changed_file(self, ctx: StepContext, name: str, fingerprint: str) -> str | None:
        return next(filter(None, (each.changed_file(ctx, name, fingerprint) for each in self.writers.values())), None)

    def finish(self) -> None:
        for writer in self._opened.values():
            writer.finish()

    def files_written(self) -> dict[str, str]:
        return dict(file for writer in self._opened.values() for file in writer.files_written().items())

    def close(self) -> None:
        with ExitStack() as stack:
            for writer in self._opened.values():
                stack.callback(writer.close)


class MultiWriter(_Composite):
    """Gives every item to each of its writers, in order. An item that one refuses is kept by none."""

    def __init__(self, *writers: AnyWriter) -> None:
        super().__init__({str(place): writer for place, writer in enumerate(writers, 1)})

    def write(self, items: Sequence[object]) -> None:
        for writer in self._opened.values():
            writer.write(items)


class RoutingWriter(_Composite):
    """Gives each item to `writers[route(item)]`, or else to `default`."""

    def __init__(
        self,
        route: Callable[[Any], Hashable],
        writers: Mapping[Any, AnyWriter],
        *,
        default: AnyWriter | None = None,
    ) -> None:
        self.route = route
        # A writer that serves several routes is opened once, or it would write one file twice.
        names = {id(default): "default"}
        self._names = {key: names.setdefault(id(writer), repr(key)) for key, writer in writers.items()}
        every = [*writers.values(), *([] if default is None else [default])]
        super().__init__({names[id(writer)]: writer for writer in every})
        self.calls_user_code = True

    def write(self, items: Sequence[object]) -> None:
        shares: dict[str, list[object]] = {name: [] for name in self._opened}
        for item in as_rows(items):
            key = self.route(item)
            if (name := self._names.get(key, "default")) not in shares:
                raise ValueError(f"There is no writer for the route {key!r}, only for {list(self._names)}.")
            shares[name].append(item)
        for name, share in shares.items():
            if share:
                self._opened[name].write(share)
