"""Storing an execution's position, which is read and written again whenever a step ends.

The keys of the TypedDicts in `model.position` are the stored keys.
"""

import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, cast

from batch_celery.model.position import Position, StepRecord
from batch_celery.model.stored import Format
from batch_celery.repository.formats import load_status
from batch_celery.repository.json_columns import Json

_FORMAT = Format("position")
_LEFT_OUT = {"status": "COMPLETED", "exit_code": "COMPLETED", "starts": 1, "unused": 0, "visit": 1, "run": 1}
"""A step's record is stored without the keys that have these values."""


class PositionJson(Json):
    """Each step's record is a short JSON text of its own, so a long job decodes only the records that it looks at."""

    cache_ok = True

    def dump(self, value: Position) -> dict[str, Any]:
        steps = value["steps"]
        texts = steps.texts | _encode(steps.decoded) if isinstance(steps, _LazyRecords) else _encode(steps)
        return _FORMAT.stamp({**value, "steps": texts})

    def load(self, stored: dict[str, Any]) -> Position:
        position = _FORMAT.open(stored)
        position["steps"] = _LazyRecords(position["steps"])
        return cast(Position, position)


class _LazyRecords(MutableMapping[str, StepRecord]):
    """Decodes a record when it is first asked for. From then on its text is out of date, since it may be changed."""

    def __init__(self, texts: dict[str, str]) -> None:
        self.texts = texts
        self.decoded: dict[str, StepRecord] = {}

    def __getitem__(self, name: str) -> StepRecord:
        if name not in self.decoded:
            record = _LEFT_OUT | json.loads(self.texts[name])
            load_status(record["status"])
            self.decoded[name] = record
        return self.decoded[name]

    def __setitem__(self, name: str, record: StepRecord) -> None:
        self.texts[name], self.decoded[name] = "", record

    def __delitem__(self, name: str) -> None:
        del self.texts[name]
        self.decoded.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __len__(self) -> int:
        return len(self.texts)


def _encode(records: Mapping[str, StepRecord]) -> dict[str, str]:
    left_out = _LEFT_OUT.items()
    return {
        name: json.dumps(dict(field for field in record.items() if field not in left_out), separators=(",", ":"))
        for name, record in records.items()
    }
