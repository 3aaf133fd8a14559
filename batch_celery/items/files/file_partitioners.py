"""Partitioners for files. A file reader also splits itself, into `grid_size` parts, when given none."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Mapping
from typing import Unpack

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.running_step import RunningStep
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.storage.settings import Paths, Storage, StorageOptions
from batch_celery.items.reading import Partitioner
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Param


def byte_ranges(reader: FileReader, *, size: int) -> Partitioner:
    """Split the files of the step's `reader` between records, into partitions of about `size` bytes on disk."""
    if size < 1:
        raise DefinitionError(f"byte_ranges needs a size of at least 1 byte, not {size}.")

    def partitioner(ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, object]]:
        files = InputFiles(reader.path, reader.storage, ctx).find()
        return reader.partitions(ctx, math.ceil(sum(file.size() for file in files) / size))

    vars(partitioner)["local_files"] = reader.path
    return partitioner


def one_per_file(paths: Late[Paths], *, key: str = "path", **storage: Unpack[StorageOptions]) -> Partitioner:
    """Make a partition for each file, named after it. The step finds the file's path as `Param(key)`.

    A reader that is given these same `paths` reads only its partition's. Without options of its own, this uses the
    `storage_options` and `within` of the step's reader.
    """
    own_storage = Storage(**storage)

    def partitioner(ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, object]]:
        # None if a function makes the reader, since options may then differ between partitions.
        reader = RunningStep(ctx).partitioned_reader
        inputs = InputFiles(paths, own_storage if storage else getattr(reader, "storage", own_storage), ctx)
        if inputs.needs_more_than_names() and getattr(reader, "path", None) != paths:
            raise DefinitionError(
                f"Step {ctx.step_name!r} has open files or URLs with credentials, which a partition cannot store. "
                "Give one_per_file and the reader the same paths, or move the credentials to storage_options."
            )
        files = inputs.find()
        if missing := [file.name for file in files if not file.exists()]:
            raise InputError(f"{missing[0]} is not a file. Give the path of a file that every worker can see.")
        names, among = [file.name for file in files], inputs.digest()
        if isinstance(reader, FileReader) and reader.path in (Param(key), paths):
            reader.compare_files(inputs, names)
        start = posixpath.commonprefix(names).rfind("/") + 1
        return {name[start:]: {key: name, "own_file": [among, name]} for name in names}

    vars(partitioner)["local_files"] = paths
    return partitioner
