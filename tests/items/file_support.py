"""Drives a file reader as a chunk step does, without a database, so that thousands of restarts take a moment."""

import contextlib
import copy
import itertools
import json
import tracemalloc
from types import SimpleNamespace

from batch_celery.items import BadRecord

_executions = itertools.count(1)


def context(partition=None, **params):
    return SimpleNamespace(
        params=params, partition=stored(partition or {}), step_name="load", execution_id=next(_executions)
    )


def stored(value):
    return json.loads(json.dumps(value))


@contextlib.contextmanager
def opened(reader, checkpoint=None, partition=None, **params):
    with contextlib.closing(copy.copy(reader)) as running:
        running.open(context(partition, **params), stored(checkpoint))
        yield running


def read_chunk(reader, size):
    """The next `size` records as (origin, item or BadRecord)."""
    chunk, items = [], []
    while len(chunk) < size:
        before, bad = len(items), None
        try:
            reader.read_into(items, size - len(chunk))
        except BadRecord as error:
            bad = error
        chunk += [(reader.locate(index), items[index]) for index in range(before, len(items))]
        if bad is None:
            break
        chunk.append((bad.origin, bad))
    return chunk


def read_records(reader, *, size=1000, grid=None, restart=False):
    """Read everything. With `restart`, each chunk is read by a new reader, which then reads on and is lost."""
    records = []
    for partition in reader.partitions(context(), grid).values() if grid else [None]:
        checkpoint, ended = None, False
        while not ended:
            with opened(reader, checkpoint, partition) as running:
                while True:
                    records += (chunk := read_chunk(running, size))
                    checkpoint, ended = running.checkpoint(), len(chunk) < size
                    if ended or restart:
                        break
                read_chunk(running, 2)
    return records


def read_all(reader, **options):
    """The items, with the message in the place of each bad record."""
    return [str(item) if isinstance(item, BadRecord) else item for _, item in read_records(reader, **options)]


def save(folder, content, name="in.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def count_and_peak(reader, chunk_size):
    """Read all. Returns the number of items, and the most bytes that were allocated at once."""
    count = 0
    tracemalloc.start()
    try:
        with opened(reader) as running:
            while running.read_into(items := [], chunk_size) or items:
                count += len(items)
                running.checkpoint()
        return count, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
