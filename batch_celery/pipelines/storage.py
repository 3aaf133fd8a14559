"""A ledger that loads from the repository as it is asked, and writes back what has changed."""

from dataclasses import MISSING, fields
from typing import Any

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository
from batch_celery.model import codec
from batch_celery.pipelines.ledger import DependencyState, Ledger, MemberState, Need, Node
from batch_celery.pipelines.plan import Plan, plan_of
from batch_celery.pipelines.store import evaluation_units, member_rows, tables
from batch_celery.pipelines.store.member_rows import Row

_TABLES: dict[type, sa.Table] = {Node: tables.members, Need: tables.dependencies}
_COLUMNS = {
    kind: [c.name for c in table.c if c.name not in ("pipeline_id", "details")] for kind, table in _TABLES.items()
}
_DETAILS = {
    kind: {
        each.name: each.default if each.default_factory is MISSING else each.default_factory()
        for each in fields(kind)
        if each.name not in _COLUMNS[kind]
    }
    for kind in _TABLES
}


class StoredLedger(Ledger):
    def __init__(self, connection: sa.Connection, pipeline_id: int) -> None:
        super().__init__(
            lambda *match: [node_of(row) for row in self._load(Node, *match)],
            lambda *match: [need_of(row) for row in self._load(Need, *match)],
        )
        self.connection, self.pipeline_id = connection, pipeline_id
        self._stored: dict[type, dict[int, Row]] = {Node: {}, Need: {}}
        self.is_new = False
        self.is_new = not self.nodes.find("id", 0)
        """Nothing has been stored yet."""

    def save(self) -> None:
        for kind, records in ((Node, self.nodes), (Need, self.needs)):
            stored = self._stored[kind]
            rows = [self._row_of(record) for record in records.known.values()]
            new = [row for row in rows if row["id"] not in stored]
            changed = [row for row in rows if row["id"] in stored and row != dict(stored[row["id"]])]
            gone = [row for row in stored.values() if row["id"] not in records.known]
            member_rows.save(self.connection, _TABLES[kind], new, changed, gone)

    def load_all(self) -> None:
        self.nodes.complete([node_of(row) for row in self._rows(Node)])
        self.needs.complete([need_of(row) for row in self._rows(Need)])

    def _load(self, kind: type, attribute: str, value: Any) -> list[Row]:
        if self.is_new:
            return []
        value = value.value if isinstance(value, MemberState | DependencyState) else value
        return self._rows(kind, **{attribute: value})

    def _rows(self, kind: type, **equal: Any) -> list[Row]:
        rows = member_rows.find(self.connection, _TABLES[kind], self.pipeline_id, **equal)
        self._stored[kind] |= {row["id"]: row for row in rows}
        return list(rows)

    def _row_of(self, record: Any) -> Row:
        kind = type(record)
        details = {name: value for name, usual in _DETAILS[kind].items() if (value := getattr(record, name)) != usual}
        row = {name: getattr(record, name) for name in _COLUMNS[kind]}
        return row | {"pipeline_id": self.pipeline_id, "state": record.state.value, "details": codec.dumps(details)}


def node_of(row: Row) -> Node:
    columns = {name: row[name] for name in _COLUMNS[Node] if name != "path_key"}
    columns["state"] = MemberState(row["state"])
    return Node(**columns, **codec.loads(row["details"]))


def need_of(row: Row) -> Need:
    columns = {name: row[name] for name in _COLUMNS[Need]}
    columns["state"] = DependencyState(row["state"])
    return Need(**columns, **codec.loads(row["details"]))


def whole_run(repository: Repository, connection: sa.Connection, pipeline_id: int) -> tuple[Plan, Ledger]:
    """Everything at once, for reading. The rows are of one moment only if the caller holds the pipeline's lock."""
    ledger = Ledger()
    for row in member_rows.find(connection, tables.members, pipeline_id):
        ledger.nodes.track(node_of(row))
    # The plan of the very rows that were read, since a restart may be changing them.
    opened = (
        evaluation_units.find_execution(connection, ledger.root.execution_id or 0) if 0 in ledger.nodes.known else None
    )
    if opened is None:
        return {}, Ledger()
    plan = plan_of(definitions.load(repository, connection, opened.definition_id))
    for need in map(need_of, member_rows.find(connection, tables.dependencies, pipeline_id)):
        node = ledger.nodes.known.get(need.member_id)
        if node is not None and need.position < len(plan[node.key]["needs"]):
            ledger.needs.track(need)
    return plan, ledger
