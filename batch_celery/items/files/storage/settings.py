"""What a reader is told about where its files are."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias, TypedDict

from batch_celery.errors import DefinitionError
from batch_celery.model.item_protocols import Late


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


OnePath: TypeAlias = str | os.PathLike[str] | Readable
Paths: TypeAlias = OnePath | Sequence[OnePath]
"""A path or a URL, a pattern with `*` or `?`, an open binary file, or a list of those."""


class StorageOptions(TypedDict, total=False):
    """The keywords of `Storage`, which every reader of files takes."""

    storage_options: Late[Mapping[str, object]] | None
    within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
    max_unpacked_size: int | None


@dataclass(frozen=True, kw_only=True)
class Storage:
    storage_options: Late[Mapping[str, object]] | None = field(default=None, repr=False)
    """For fsspec's file system. They hold credentials, so they are never stored or shown."""
    within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None
    """The folders or URLs under which the files must be."""
    max_unpacked_size: int | None = None
    """In bytes. The default depends on the packed size; see `unpacking`."""

    def __post_init__(self) -> None:
        if self.max_unpacked_size is not None and self.max_unpacked_size < 1:
            raise DefinitionError(f"max_unpacked_size must be at least 1 byte, not {self.max_unpacked_size}.")
