"""`Schedule`: what `job.schedule` declares. Declaring stores nothing; `batch_celery.schedules` does the rest."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Collection, Container, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, tzinfo
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Literal, TypeAlias

from batch_celery.api.timetable import DAY, INSTANT, Timetable, zone_name
from batch_celery.errors import DefinitionError, InvalidParameters
from batch_celery.model.limits import check_name
from batch_celery.model.settings import Duration, seconds

if TYPE_CHECKING:
    from batch_celery.api.job import Job

DEFAULT_NAME = "default"

AfterPrevious: TypeAlias = Literal["ended", "completed"] | None
ParamsOfTime: TypeAlias = Callable[[datetime], object] | object
"""A function of the due time, or fixed parameters."""
Bound: TypeAlias = date | str
"""One end of a range. A date stands for its whole day. A time with no zone is in that of the schedule."""


class Schedule:
    """Made by `job.schedule`. `caller` is the frame that called that."""

    def __init__(
        self,
        job: Job,
        when: object,
        caller: FrameType,
        *,
        name: str,
        params: object,
        timezone: str | tzinfo | None,
        skip: Container[date],
        after_previous: AfterPrevious,
        deadline: Duration | None,
    ) -> None:
        self.job, self.name = job, check_name(name, "The name of a schedule")
        what = title(job.name, name)
        if name in job.schedules:
            raise DefinitionError(f"{what} is declared twice. Give each schedule of a job a name= of its own.")
        if after_previous not in ("ended", "completed", None):
            raise DefinitionError(
                f'{what}: after_previous must be "ended", "completed" or None, but is {after_previous!r:.80}.'
            )
        self._zone = None if timezone is None else zone_name(timezone, f"{what}: timezone")
        self._timetable = Timetable.of(when, "UTC")
        self.params, self.skip = _checked_params(job, params, what), _checked_skip(skip, what)
        self.after_previous = after_previous
        self.deadline = None if deadline is None else seconds(deadline, f"{what}: deadline")
        self.module, self.source = _origin(caller)

    def __repr__(self) -> str:
        return f"<Schedule {self.name} of {self.job.name}>"

    @property
    def timetable(self) -> Timetable:
        """Made at each use, since the app's time zone may be set after the schedule is declared."""
        zone = self._zone or zone_name(self.job.batch.app.timezone, "The app's time zone")
        return replace(self._timetable, zone=zone)

    def times(self, since: Bound, until: Bound) -> Iterator[datetime]:
        """The due times in a range that includes both ends, in the schedule's zone. Skipped days are left out."""
        timetable = self.timetable
        return map(timetable.local, timetable.between(*span(timetable, since, until), self.skip))


def title(job_name: str, name: str) -> str:
    return f"The schedule{'' if name == DEFAULT_NAME else f' {name!r}'} of job {job_name!r}"


def span(timetable: Timetable, since: Bound, until: Bound) -> tuple[datetime, datetime]:
    """The instant before a range, and its last one."""
    first, last = instant(timetable, since), instant(timetable, until, end=True)
    if last < first:
        raise InvalidParameters(f"The range ends on {until}, before it begins on {since}. Swap them.")
    return first - INSTANT, last


def instant(timetable: Timetable, bound: Bound, *, end: bool = False) -> datetime:
    value: object = bound
    if isinstance(bound, str):
        for kind in (datetime, date):
            with suppress(ValueError):
                value = kind.fromisoformat(bound)
    if not isinstance(value, date) or not 1900 <= value.year < 9000:
        raise InvalidParameters(f"{bound!r:.80} is not a date or a time such as 2026-11-30 or 2026-11-30T23:00.")
    if not isinstance(value, datetime):
        return timetable.start_of(value + DAY) - INSTANT if end else timetable.start_of(value)
    if value.tzinfo is None:
        value = value.replace(tzinfo=timetable.local(datetime.now(UTC)).tzinfo)
        if value.replace(fold=0).utcoffset() != value.replace(fold=1).utcoffset():
            raise InvalidParameters(
                f"The clocks change at {bound} in {timetable.zone}, so that time comes twice or never. "
                f"Add its offset, as in {value.isoformat()}."
            )
    return value.astimezone(UTC)


def _checked_params(job: Job, params: object, what: str) -> ParamsOfTime:
    if not callable(params):
        # The values are checked at each launch, since a file may not exist until then.
        if params is None or isinstance(params, dict):
            job.params.check_names(params or {})
            for name, field in (job.params.describe() or {}).items():
                if name not in (params or {}) and "default" not in field and "computed" not in field:
                    raise DefinitionError(
                        f"{what} gives no value for the parameter {name!r}. Add it to params=, which may be a "
                        "function of the due time, as in lambda due: {'day': due.date()}."
                    )
        elif job.params.model is None or not isinstance(params, job.params.model):
            job.params.check(params)
        return params
    try:
        inspect.signature(params).bind(None)
    except (TypeError, ValueError):
        raise DefinitionError(
            f"{what}: params must take the time that was due, as in lambda due: {{'day': due.date()}}. "
            "The clock would give the wrong day to a run that is made up later."
        ) from None
    return params


def _checked_skip(skip: Container[date], what: str) -> Container[date]:
    """Text or a datetime never equals a date, so such a holiday would silently be a working day."""
    given: object = skip
    listed = given if type(given) in (list, tuple, set, frozenset, dict) and isinstance(given, Collection) else ()
    wrong = [each for each in listed if not isinstance(each, date) or isinstance(each, datetime)]
    if wrong or isinstance(given, str) or not isinstance(given, Container):
        raise DefinitionError(
            f"{what}: skip takes a container of dates, such as {{date(2026, 12, 25)}}, but got "
            f"{wrong[0] if wrong else skip!r:.80}."
        )
    return skip


def _origin(caller: FrameType) -> tuple[str, str]:
    """The module whose import declares the schedule, and a hash of the source that does it.

    The source is read now, since a deploy may replace the file while this process goes on with the old code.
    """
    top = caller
    while top.f_code.co_name != "<module>" and top.f_back is not None:
        top = top.f_back
    digest = hashlib.sha256()
    # How a worker was started must make no difference.
    for frame in [caller] if top.f_globals.get("__name__") == "__main__" else [caller, top]:
        with suppress(OSError):
            digest.update(Path(frame.f_code.co_filename).read_bytes())
    return str(top.f_globals.get("__name__")), digest.hexdigest()
