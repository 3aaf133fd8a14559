"""Partitioners for files. A file reader also splits itself, into `grid_size` parts, when given none."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.running_step import RunningStep
from batch_celery.items.files.text_files import Paths, find_files, paths_digest
from batch_celery.items.reading import Partitioner
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Param


def byte_ranges(reader: FileReader, *, size: int) -> Partitioner:
    """Split the files of the step's `reader` between records, into partitions of about `size` bytes on disk."""
    if size < 1:
        raise DefinitionError(f"byte_ranges needs a size of at least 1 byte, not {size}.")

    def partitioner(ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, object]]:
        paths = filter(os.path.isfile, find_files(reader.path, ctx))
        return reader.partitions(ctx, math.ceil(sum(map(os.path.getsize, paths)) / size))

    vars(partitioner)["local_files"] = reader.path
    return partitioner


def one_per_file(paths: Late[Paths], *, key: str = "path") -> Partitioner:
    """Make a partition for each file, named after it. The step finds the file's path as `Param(key)`.

    A reader that is given these same `paths` reads only its partition's.
    """

    def partitioner(ctx: StepContext, grid_size: int) -> Mapping[str, Mapping[str, object]]:
        files = find_files(paths, ctx)
        if missing := [path for path in files if not os.path.isfile(path)]:
            raise InputError(f"{missing[0]} is not a file. Give the path of a file that every worker can see.")
        if (reader := _reader_of(ctx)) and reader.path in (Param(key), paths):
            reader.compare_files(files)
        folder = os.path.commonpath([os.path.dirname(path) for path in files])
        among = paths_digest(paths, ctx)
        return {os.path.relpath(path, folder): {key: path, "own_file": [among, path]} for path in files}

    vars(partitioner)["local_files"] = paths
    return partitioner


def _reader_of(ctx: StepContext) -> FileReader | None:
    """The file reader that all partitions share. None if a function makes the reader, since options may then differ."""
    reader = RunningStep(ctx).partitioned_reader
    return reader if isinstance(reader, FileReader) else None
