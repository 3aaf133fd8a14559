"""Storing an execution's position, which is read and written again whenever a step ends."""

import json
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import sqlalchemy as sa

from batch_celery.repository.columns import Json

_USUAL = {"status": "COMPLETED", "exit_code": "COMPLETED", "starts": 1, "unused": 0, "visit": 1, "run": 1}


class PositionJson(Json):
    """Each step's record is a short text of its own, so a long job pays only for the records that it looks at."""

    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        steps = value["steps"]
        texts = steps.texts | _encode(steps.opened) if isinstance(steps, _Records) else _encode(steps)
        return super().process_bind_param(value | {"steps": texts}, dialect)

    @staticmethod
    def revive(plain: Any) -> Any:
        return plain | {"steps": _Records(plain["steps"])}


class _Records(MutableMapping[str, Any]):
    def __init__(self, texts: dict[str, str]) -> None:
        self.texts = texts
        self.opened: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self.opened:
            self.opened[name] = _USUAL | json.loads(self.texts[name])
        return self.opened[name]

    def __setitem__(self, name: str, record: Any) -> None:
        self.texts[name], self.opened[name] = "", record

    def __delitem__(self, name: str) -> None:
        del self.texts[name]
        self.opened.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __len__(self) -> int:
        return len(self.texts)


def _encode(records: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: json.dumps(dict(field for field in record.items() if field not in _USUAL.items()), separators=(",", ":"))
        for name, record in records.items()
    }
