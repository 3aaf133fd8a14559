"""The names of the files that the partitions of a step write."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote

from batch_celery.errors import StepError
from batch_celery.items.files.writing.staged_file import digest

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
    return Path(str(as_pattern(path)).replace(_PLACE, name))


def as_pattern(path: str | os.PathLike[str]) -> Path:
    """The path with `{partition}` where a partition's name goes."""
    return Path(path) if _PLACE in os.fspath(path) else Path(path).with_stem(f"{Path(path).stem}-{_PLACE}")


def hidden_file(path: Path, suffix: str) -> Path:
    """A file about all the partitions of an absolute path, in the innermost folder that they share."""
    folder = next(parent for parent in path.parents if _PLACE not in str(parent))
    pattern = path.relative_to(folder)
    return folder / f".{pattern.name[:40]}.{digest(str(pattern))}{suffix}"
