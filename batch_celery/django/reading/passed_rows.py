"""The rows that lie ahead of a reader but must not be read, because the step has moved them there or inserted them.

They are kept in the checkpoint, in compressed blocks, so they commit with the change that made them.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

from batch_celery.django.reading.keyset import Identity
from batch_celery.engine.partitions import other_checkpoints
from batch_celery.errors import InputError
from batch_celery.model import codec
from batch_celery.model.context import StepContext
from batch_celery.runtime.context import claim_of

_KEY = "passed_rows"
_BLOCK_ROWS = 1000
_MOST_ROWS = 500_000
_MOST_CHARACTERS = 3_000_000


class PassedRows:
    """`source` names the table, since partitions may read different ones."""

    def __init__(self, ctx: StepContext, source: str, checkpoint: Mapping[str, Any]) -> None:
        self._ctx, self._source = ctx, source
        self._blocks: list[str] = list(checkpoint.get(_KEY, {}).get(source, ()))
        self._open: list[Identity] = _unpack(self._blocks.pop()) if self._blocks else []
        """The rows of the last block, which still grows."""
        self.all = {*self._open, *(row for block in self._blocks for row in _unpack(block))}
        """Those of the other partitions too."""
        self._known_blocks: set[int] = set()

    def add(self, rows: Iterable[Identity]) -> None:
        for row in rows:
            if row not in self.all:
                if len(self._open) >= _BLOCK_ROWS:
                    self._close_block()
                self._open.append(row)
                self.all.add(row)

    def add_other_partitions(self) -> None:
        """Call it after fetching keys. A row that was moved before that fetch is then in a checkpoint."""
        claim = claim_of(self._ctx)
        with claim.reads.read() as connection:
            found = other_checkpoints(connection, claim.unit, _KEY)
        for text in found:
            stored = codec.loads(text).get("reader")
            for block in stored.get(_KEY, {}).get(self._source, ()) if isinstance(stored, Mapping) else ():
                if hash(block) not in self._known_blocks:
                    self._known_blocks.add(hash(block))
                    self.all.update(_unpack(block))

    def dump(self) -> dict[str, object]:
        return {_KEY: {self._source: [*self._blocks, _pack(self._open)]}} if self._open else {}

    def _close_block(self) -> None:
        self._blocks.append(_pack(self._open))
        self._open = []
        count = len(self._blocks) * _BLOCK_ROWS
        if count >= _MOST_ROWS or sum(map(len, self._blocks)) > _MOST_CHARACTERS:
            raise InputError(
                f"Step {self._ctx.step_name!r} has moved or inserted {count:,} rows ahead of its reader, and cannot "
                "remember more. Give the queryset a filter that leaves out those rows, then restart. Next time, use "
                'order_by("pk") if the order does not matter.'
            )


def _pack(rows: list[Identity]) -> str:
    plain: object = rows
    numbers = [row[0] for row in rows if len(row) == 1 and type(row[0]) is int]
    if len(numbers) == len(rows):  # The gaps between ids compress far better than the ids.
        plain = {"gaps": [high - low for low, high in pairwise([0, *sorted(numbers)])]}
    return base64.b64encode(zlib.compress(codec.dumps(plain).encode())).decode()


def _unpack(block: str) -> list[Identity]:
    plain = codec.loads(zlib.decompress(base64.b64decode(block)).decode())
    return list(zip(accumulate(plain["gaps"])) if isinstance(plain, dict) else map(tuple, plain))
