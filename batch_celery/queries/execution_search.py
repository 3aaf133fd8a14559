"""Finding executions in a history of any length."""

import bisect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from itertools import islice
from operator import neg

import sqlalchemy as sa

from batch_celery.engine.repository import Repository
from batch_celery.errors import InvalidParameters
from batch_celery.model.status import Status
from batch_celery.model.text import storable
from batch_celery.queries import execution_records
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.params_filter import ParamsFilter
from batch_celery.repository.schema import executions

PAGE_SIZE = 500
"""How many records are read at once."""
_SCAN_SIZE = 2_000
# `date.min` and `date.max` cannot be moved to another time zone.
_EARLIEST, _LATEST = datetime(1971, 1, 1), datetime(9000, 1, 1)

_NEXT = executions.alias("successor")
IS_UNFINISHED = sa.and_(
    executions.c.status.in_([Status.FAILED.value, Status.STOPPED.value]),
    executions.c.root_id.is_(None),
    ~sa.exists().where(_NEXT.c.instance_id == executions.c.instance_id, _NEXT.c.number > executions.c.number),
)
"""It has failed or was stopped, and nobody has restarted it. A child job is left to its parent."""


@dataclass(frozen=True)
class Search:
    job_name: str | None
    statuses: Collection[str]
    params: ParamsFilter | None
    start: datetime | None
    end: datetime | None
    before: int | None

    def run(self, repository: Repository, limit: int | None) -> list[tuple[int, str]]:
        """The id and the job's name of each match, newest first."""
        size = _SCAN_SIZE if self.params or limit is None else min(limit, _SCAN_SIZE)
        return list(islice(self._matches(repository, size), limit))

    def count_by_status(self, repository: Repository) -> dict[str, int]:
        """It heeds neither `params` nor `before`."""
        query = sa.select(executions.c.status, sa.func.count()).where(*self._conditions())
        with repository.read() as connection:
            return {row[0]: row[1] for row in connection.execute(query.group_by(executions.c.status))}

    def _matches(self, repository: Repository, size: int) -> Iterator[tuple[int, str]]:
        query, before = self._query().limit(size), self.before
        if self.params:
            with repository.read_execution() as connection:
                names = sa.select(executions.c.job_name).distinct()
                known = connection.scalars(names.where(*self._of_job())).all()
            query = query.where(self.params.may_match(known))
        while True:
            with repository.read_execution() as connection:
                rows = connection.execute(query if before is None else query.where(executions.c.id < before)).all()
            for row in rows:
                if not self.params or self.params.matches(row.job_name, row.params):
                    yield row.id, row.job_name
            if len(rows) < size:
                return
            before = rows[-1].id

    def _query(self) -> "sa.Select[int, str]":
        query = sa.select(executions.c.id, executions.c.job_name).order_by(executions.c.id.desc())
        if self.params:
            query = query.add_columns(executions.c.params)
        return query.where(*self._conditions())

    def _of_job(self) -> Iterator[sa.ColumnElement[bool]]:
        if self.job_name is not None:
            # No job has a name that cannot be stored, and the driver would refuse it.
            is_storable = storable(self.job_name, len(self.job_name)) == self.job_name
            yield executions.c.job_name == self.job_name if is_storable else sa.false()

    def _conditions(self) -> Iterator[sa.ColumnElement[bool]]:
        yield from self._of_job()
        if self.statuses:
            yield executions.c.status.in_([str(status) for status in self.statuses])
        if self.start is not None:
            yield executions.c.created_at >= self.start
        if self.end is not None:
            yield executions.c.created_at < self.end


class RecordPages:
    """Reads the records of a search a page at a time, and keeps only the latest page."""

    def __init__(self, repository: Repository, newest_first: Sequence[int]) -> None:
        self._repository, self._ids = repository, newest_first
        self._page: tuple[int, dict[int, ExecutionRecord]] = (-1, {})

    def get(self, execution_id: int) -> ExecutionRecord | None:
        """None if it has been purged since the search."""
        start = bisect.bisect_left(self._ids, -execution_id, key=neg) // PAGE_SIZE * PAGE_SIZE
        kept, records = self._page
        if kept != start:
            records = execution_records.get_many(self._repository, self._ids[start : start + PAGE_SIZE])
            self._page = (start, records)
        return records.get(execution_id)


def start_of(given: date | str | None, what: str, zone: tzinfo) -> datetime | None:
    """The time itself, or the start of the day. A day, or text without an offset, is in `zone`."""
    return _instant(given, what, zone, timedelta())


def end_of(given: date | str | None, what: str, zone: tzinfo) -> datetime | None:
    """The time itself, or the start of the next day."""
    return _instant(given, what, zone, timedelta(days=1))


def _instant(given: object, what: str, zone: tzinfo, after_midnight: timedelta) -> datetime | None:
    if given is None:
        return None
    value = _parsed(given) if isinstance(given, str) else given
    if not isinstance(value, date):
        raise InvalidParameters(
            f"{what}={given!r:.80} is not a day or a time. Write it like 2026-03-02 or 2026-03-02T14:30."
        )
    if not _EARLIEST.year <= value.year < _LATEST.year:
        value = _EARLIEST if value.year < _EARLIEST.year else _LATEST
    moment = value if isinstance(value, datetime) else datetime.combine(value, time()) + after_midnight
    # A naive datetime object is in the machine's zone, as `datetime.now()` gives it.
    if moment.tzinfo is None and not isinstance(given, datetime):
        moment = moment.replace(tzinfo=zone)
    return moment.astimezone(UTC)


def _parsed(text: str) -> date | None:
    for kind in (date, datetime):
        try:
            return kind.fromisoformat(text)
        except ValueError:
            continue
    return None
