"""Loads the state of a run from its rows, and writes back what has changed."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.pipelines.definition.plan import Plan
from batch_celery.pipelines.rules.records import ROOT_ID, MemberRecord, key_of
from batch_celery.pipelines.rules.run_state import RunState
from batch_celery.pipelines.store import execution_rows, formats, member_rows, plans, tables
from batch_celery.pipelines.store.formats import Row


class StoredRunState(RunState):
    """Loads each record when the rules first ask for it."""

    def __init__(self, connection: sa.Connection, pipeline_id: int, plan: Plan) -> None:
        super().__init__(
            plan,
            lambda *match: [formats.load_member(row) for row in self._find(tables.members, *match)],
            lambda *match: [formats.load_dependency(row) for row in self._find(tables.dependencies, *match)],
        )
        self.connection, self.pipeline_id = connection, pipeline_id
        self._stored: dict[sa.Table, dict[int, Row]] = {tables.members: {}, tables.dependencies: {}}
        self.is_new = False
        """Nothing has been stored yet, so there is nothing to load."""
        self.is_new = not self.members.find("id", ROOT_ID)

    def save(self) -> None:
        self._save(tables.members, map(formats.dump_member, self.members.known.values()))
        self._save(tables.dependencies, map(formats.dump_dependency, self.dependencies.known.values()))

    def load_all(self) -> None:
        self.members.complete(map(formats.load_member, self._rows(tables.members)))
        self.dependencies.complete(map(formats.load_dependency, self._rows(tables.dependencies)))

    def _save(self, table: sa.Table, dumped: Iterable[Row]) -> None:
        stored = self._stored[table]
        rows = {row["id"]: {**row, "pipeline_id": self.pipeline_id} for row in dumped}
        new = [row for row_id, row in rows.items() if row_id not in stored]
        changed = [row for row_id, row in rows.items() if row_id in stored and row != stored[row_id]]
        gone = [row for row_id, row in stored.items() if row_id not in rows]
        member_rows.save(self.connection, table, new, changed, gone)

    def _find(self, table: sa.Table, column: str, value: object) -> Sequence[Row]:
        if self.is_new:
            return []
        return self._rows(table, **{column: value.value if isinstance(value, StrEnum) else value})

    def _rows(self, table: sa.Table, **equal: object) -> Sequence[Row]:
        rows = member_rows.find(self.connection, table, self.pipeline_id, **equal)
        self._stored[table] |= {row["id"]: row for row in rows}
        return rows


def all_members(connection: sa.Connection, pipeline_id: int) -> list[MemberRecord]:
    return [formats.load_member(row) for row in member_rows.find(connection, tables.members, pipeline_id)]


def member_at(connection: sa.Connection, pipeline_id: int, path: str) -> MemberRecord | None:
    rows = member_rows.find(connection, tables.members, pipeline_id, path_key=key_of(path))
    return formats.load_member(rows[0]) if rows else None


def whole_run(repository: Repository, connection: sa.Connection, pipeline_id: int) -> RunState:
    """Load everything at once, for reading. Without the pipeline's lock, the rows may be from different moments."""
    run = RunState({})
    run.members.complete(all_members(connection, pipeline_id))
    # A restart may be changing the plan, so take the one that the root that was just read names.
    opened = execution_rows.find(connection, run.root.execution_id or 0) if ROOT_ID in run.members.known else None
    if opened is None:
        return RunState({})
    run.plan = plans.load(repository, connection, opened.definition_id)
    for dependency in map(formats.load_dependency, member_rows.find(connection, tables.dependencies, pipeline_id)):
        member = run.members.known.get(dependency.member_id)
        if member is not None and dependency.position < len(run.plan[member.key]["needs"]):
            run.dependencies.track(dependency)
    return run
