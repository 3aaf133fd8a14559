"""Writes Parquet files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyarrow import types

from batch_celery.errors import DefinitionError, StepError
from batch_celery.items.arrow.parquet_pieces import MAGIC, footer, piece
from batch_celery.items.arrow.values import exact_array, is_text
from batch_celery.items.files.writing.file_writer import FileWriter
from batch_celery.items.files.writing.places import Ending
from batch_celery.items.mappings import as_mappings, is_batch
from batch_celery.items.sql.columns import UnfitValue
from batch_celery.items.totals import Totals
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late

_COMPRESSIONS = ("snappy", "zstd", "gzip", "brotli", "lz4", "none")


class ParquetWriter(FileWriter):
    """Writes record batches to a Parquet file. With a `schema`, it also takes dicts, dataclasses or models.

    `schema` is an Arrow schema or a mapping of names to Arrow types. It picks and orders the columns. Without it,
    they are those of the first batch. The other options are those of `CsvWriter`.
    """

    def __init__(
        self,
        path: Late[str | os.PathLike[str]],
        schema: pa.Schema | Mapping[str, pa.DataType] | None = None,
        *,
        compression: str = "snappy",
        merge: bool = False,
        storage_options: Late[Mapping[str, object]] | None = None,
        within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    ) -> None:
        super().__init__(path, None, "utf-8", merge=merge, storage_options=storage_options, within=within)
        if compression not in _COMPRESSIONS:
            raise DefinitionError(
                f"ParquetWriter's compression must be one of {', '.join(_COMPRESSIONS)}, not {compression!r}."
            )
        try:
            self.schema = None if schema is None else pa.schema(schema)
        except (TypeError, ValueError):
            raise DefinitionError(
                f"ParquetWriter's schema takes Arrow types, as in {{'id': pyarrow.int64()}}, not {schema!r}."
            ) from None
        self.compression = compression

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        self._columns: list[str] | None = None
        """The names and types of the columns that have been written. All row groups of a file must share them."""
        super().open(ctx, checkpoint)
        if checkpoint and checkpoint["size"]:
            self._columns = self._columns_of(checkpoint)
            if self.schema is not None:
                self._check_columns(_described(self.schema), "the writer's schema")

    def checkpoint(self) -> dict[str, object]:
        return super().checkpoint() | {"parquet": self._columns}

    def rewind(self, checkpoint: Mapping[str, Any]) -> None:
        super().rewind(checkpoint)
        self._columns = checkpoint["parquet"]

    def _records(self, items: Any) -> bytes:
        table = _as_table(items) if self.schema is None else _fitted(items, self.schema)
        self._check_columns(columns := _described(table.schema), "a later batch")
        try:
            data = piece(table, self.compression)
        except pa.ArrowNotImplementedError as error:
            raise StepError(f"Parquet cannot hold the columns {columns}: {error}. Cast them first.") from None
        self._columns = columns
        return data

    def _accept_part(self, name: str, part: Mapping[str, Any]) -> None:
        self._check_columns(columns := self._columns_of(part), f"partition {name!r}")
        self._columns = columns

    def _head(self) -> bytes:
        return MAGIC

    def _tail(self, totals: Totals, body: Ending) -> bytes:
        if self._columns is not None:
            return footer(body())
        empty = piece((self.schema or pa.schema([])).empty_table(), self.compression)
        return empty + footer([MAGIC, empty])

    def _columns_of(self, checkpoint: Mapping[str, Any]) -> list[str]:
        if "parquet" not in checkpoint:
            raise StepError(
                f"Step {self._ctx.step_name!r} began its output with a writer of text. Restore that and restart. Or "
                "launch a new instance, which repeats all of the work done so far."
            )
        return list(checkpoint["parquet"])

    def _check_columns(self, columns: list[str], owner: str) -> None:
        if self._columns not in (None, columns):
            raise StepError(
                f"{self._name} began with the columns {self._columns}, but {owner} has {columns}. Give ParquetWriter "
                "the schema that the file began with, and restart. Or give it a schema that suits all rows, and "
                "launch a new instance, which repeats all of the work done so far."
            )


def _described(schema: pa.Schema) -> list[str]:
    return [f"{field.name}: {field.type}{'' if field.nullable else ' not null'}" for field in schema]


def _as_table(items: Any) -> pa.Table:
    if not is_batch(items):
        raise StepError(
            "ParquetWriter does not guess the types of single items. Give it a schema, as in "
            "ParquetWriter(path, {'id': pyarrow.int64()}), or use a reader of Arrow batches."
        )
    # The metadata of one batch, such as the index that pandas notes, would be wrong for the whole file.
    return pa.table(items).replace_schema_metadata()


def _fitted(items: Any, schema: pa.Schema) -> pa.Table:
    """The items with exactly this schema."""
    faults: dict[int, str] = {}
    records = () if is_batch(items) else as_mappings(items)
    arrays = []
    for field in schema:
        name = field.name
        # Taking it for null would hide a misspelled name.
        if (present := next((each for each in records or [items.schema.names] if name not in each), None)) is not None:
            raise StepError(
                f"ParquetWriter's schema names {name!r}, but an item has only {', '.join(map(str, present))}. "
                "Correct the name, or give such items that field with the value None."
            )
        if records:
            array = exact_array(name, [record[name] for record in records], field.type, faults)
        else:
            array = _cast(name, items[name], field.type, faults)
        if array.null_count and not field.nullable:
            faults.setdefault(array.is_null().index(True).as_py(), f"column {name!r}: a value is needed")
        arrays.append(array)
    if faults:
        raise UnfitValue(f"Cannot write {faults[min(faults)]}.", min(faults))
    return pa.Table.from_arrays(arrays, schema=schema)


def _cast(name: str, array: pa.Array, kind: pa.DataType, faults: dict[int, str]) -> pa.Array:
    if array.type == kind:
        return array
    # Lost digits show when the values are cast back. A local time taken for UTC, or a number for a day, would not.
    own = array.type.value_type if types.is_dictionary(array.type) else array.type
    if any(matches(own) and matches(kind) for matches in (_is_number, is_text)):
        with suppress(pa.ArrowException):
            if (cast := array.cast(kind)).cast(array.type).equals(array):
                return cast
    return exact_array(name, array.to_pylist(), kind, faults)


def _is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))
