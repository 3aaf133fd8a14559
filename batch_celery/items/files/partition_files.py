"""The names of the files that the partitions of a step write."""

from __future__ import annotations

import json
import os
import re
import string
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from batch_celery.errors import StepError
from batch_celery.items.files.staged_file import digest
from batch_celery.items.reading import share_names

if TYPE_CHECKING:
    from batch_celery.runtime.context import StepContext

_PLACE = "{partition}"


def partition_path(path: str | os.PathLike[str], partition: str | None) -> Path:
    """Give a partition a file of its own: its name replaces `{partition}`, or else goes before the extension."""
    if partition is None:
        if _PLACE in os.fspath(path):
            raise StepError(f"The path {os.fspath(path)!r} has {_PLACE} in it, but the step is not partitioned.")
        return Path(path)
    name = re.sub(r"^\.", "%2E", quote(partition, safe="="))
    if not 0 < len(name) <= 100:
        name = f"{name[-60:].lstrip('.')}-{digest(partition)}"
    if _PLACE in os.fspath(path):
        return Path(os.fspath(path).replace(_PLACE, name))
    return Path(path).with_stem(f"{Path(path).stem}-{name}")


class Shares:
    """The numbered files of one output, kept by its first partition.

    The number of partitions follows the workers that are up, so a run may replace only some of an earlier run's files.
    The rest would pass for its own and double their rows. A hidden list names them, so that nothing else is removed.
    """

    def __init__(self, path: str | os.PathLike[str], ctx: StepContext) -> None:
        self._path, self._ctx = Path(path).absolute(), ctx
        folder = next(parent for parent in self._path.parents if _PLACE not in str(parent))
        pattern = self._path.relative_to(folder)
        self._list = folder / f".{pattern.name[:40]}.{digest(str(pattern))}.partitions"
        self._names = share_names(ctx.partition["first_of"], str(ctx.partition_name).rstrip(string.digits))
        self._earlier = set(json.loads(self._list.read_text()) if self._list.exists() else ()) - set(self._names)
        self._save([*self._names, *self._earlier])

    def remove_earlier(self) -> None:
        for name in self._earlier:
            partition_path(self._path, name).unlink(missing_ok=True)
        self._save(self._names)

    def _save(self, names: list[str]) -> None:
        draft = self._list.with_suffix(f".{self._ctx.fence}")
        with draft.open("w") as file:
            json.dump(sorted(names), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._list)
