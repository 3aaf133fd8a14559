"""A writer's path in one running step: where its file goes, and where the parts of a merged file wait."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from batch_celery.errors import StepError
from batch_celery.items.files.running_step import RunningStep
from batch_celery.items.files.storage.settings import Storage
from batch_celery.items.files.storage.trust import check_path
from batch_celery.items.files.writing.partition_files import partition_path
from batch_celery.items.files.writing.places import Disk, Place
from batch_celery.items.files.writing.remote_place import RemotePlace
from batch_celery.items.files.writing.staged_file import digest
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, resolve
from batch_celery.model.paths import is_url
from batch_celery.model.urls import Url


class Target:
    place: Place

    def __init__(self, path: Late[str | os.PathLike[str]], storage: Storage, ctx: StepContext) -> None:
        resolved: Any = resolve(path, ctx)
        given, self._ctx = os.fspath(resolved), ctx
        check_path(given, storage, ctx)
        if is_url(given):
            url = Url.parse(given)
            self.place, self.path = RemotePlace(url, resolve(storage.storage_options, ctx)), Path(url.path)
        else:
            self.place, self.path = Disk(), Path(given).absolute()

    def name(self, path: Path) -> str:
        return self.place.file(path).name

    def own_path(self, *, merges: bool) -> Path:
        """The file that users get from this step or partition."""
        if merges and "{partition}" in str(self.path):
            raise StepError(f"merge=True makes one file, so take {{partition}} out of {self.name(self.path)}.")
        return partition_path(self.path, None if merges else self._ctx.partition_name)

    @property
    def parts_folder(self) -> Path:
        """It is the same for a step and for its partitions, over all restarts."""
        step = RunningStep(self._ctx)
        key = digest(repr([step.repository_id, *step.plan, self.path.name]))
        return self.path.with_name(f".{self.path.name[:40]}.{key}.parts")

    def part_path(self, partition: str) -> Path:
        return self.parts_folder / digest(partition)

    def read_part(self, partition: str, checkpoint: Mapping[str, Any]) -> Iterator[bytes]:
        size = crc = 0
        for block in self.place.read_part(self.part_path(partition), checkpoint["size"], checkpoint["crc"]):
            size, crc = size + len(block), zlib.crc32(block, crc)
            yield block
        if (size, crc) != (checkpoint["size"], checkpoint["crc"]):
            self._ctx.check_owner()
            raise StepError(
                f"The output of partition {partition!r} is missing or changed. It is kept at "
                f"{self.name(self.part_path(partition))}, which every worker must be able to reach. Put it back and "
                "restart. Or launch a new instance, which repeats all of the work done so far."
            )
