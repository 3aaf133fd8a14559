"""When a schedule is due. This is arithmetic alone: it reads no clock and no database."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import count, takewhile
from zoneinfo import ZoneInfo

from celery.schedules import crontab

from batch_celery.errors import DefinitionError

INSTANT = timedelta(microseconds=1)
DAY = timedelta(days=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EXAMPLES = 'such as "0 23 * * 1-5", a Celery crontab, or a timedelta'


@dataclass(frozen=True)
class Timetable:
    """It takes aware times and gives times in UTC. Two times in one other zone would compare by the wall clock."""

    zone: str
    cron: str | None = None
    weekdays: str | None = None
    """For a Celery crontab that has days of the month too: the days of the week, which must match as well."""
    seconds: int | None = None

    @classmethod
    def of(cls, when: object, zone: str) -> Timetable:
        if isinstance(when, timedelta):
            if when < timedelta(seconds=1) or when.microseconds or when > 3660 * DAY:
                raise DefinitionError(f"An interval must be whole seconds, from one to ten years, but is {when}.")
            return cls(zone, seconds=int(when.total_seconds()))
        if isinstance(when, crontab):
            return cls._checked(zone, *_from_celery(when))
        if not isinstance(when, str) or len(when.split()) != 5:
            raise DefinitionError(f"A schedule takes five fields of cron text, {_EXAMPLES}, but got {when!r:.80}.")
        return cls._checked(zone, " ".join(when.split()), None)

    @classmethod
    def _checked(cls, zone: str, cron: str, weekdays: str | None) -> Timetable:
        from cronsim import CronSimError

        timetable = cls(zone, cron, weekdays)
        try:
            next(timetable.after(_EPOCH))
        except (CronSimError, StopIteration) as error:
            raise DefinitionError(
                f"{cron!r:.80} is not a schedule: {str(error) or 'It is never due'}. Its fields are the minute, "
                "the hour, the day of the month, the month and the day of the week."
            ) from None
        return timetable

    def __str__(self) -> str:
        if self.seconds is not None:
            return f"every {timedelta(seconds=self.seconds)}".removesuffix(", 0:00:00")
        return f"{self.cron}" + (f" on weekdays {self.weekdays}" if self.weekdays else "")

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(ZoneInfo(self.zone))

    def start_of(self, day: date) -> datetime:
        return datetime.combine(day, time(), ZoneInfo(self.zone)).astimezone(UTC)

    def end_of_day(self, moment: datetime) -> datetime:
        """The last instant of the local day that `moment` is in."""
        return self.start_of(self.local(moment).date() + DAY) - INSTANT

    def after(self, moment: datetime) -> Iterator[datetime]:
        """Every due time later than `moment`, in order."""
        last = moment.astimezone(UTC)
        for candidate in self._candidates(last):
            # From within the hour that is repeated in autumn, a time in its first pass would lie in the past.
            if (due := candidate.astimezone(UTC)) > last:
                yield (last := due)

    def between(self, after: datetime, until: datetime, skip: Container[date] = ()) -> Iterator[datetime]:
        """The due times later than `after`, up to and including `until`, that are not on a day in `skip`."""
        while True:
            for due in takewhile(lambda each: each <= until, self.after(after)):
                if self.local(due).date() in skip:
                    after = max(due, self.end_of_day(due))
                    break
                yield due
            else:
                return

    def latest(self, after: datetime, until: datetime, skip: Container[date] = ()) -> datetime | None:
        """The last of `between`. It looks back from the end, so that a long range costs little."""
        span = timedelta(seconds=1)
        while True:
            start = max(after, until - span)
            if (found := max(self.between(start, until, skip), default=None)) or start == after:
                return found
            span *= 4

    def includes(self, moment: datetime) -> bool:
        return next(self.after(moment - INSTANT), None) == moment

    def _candidates(self, moment: datetime) -> Iterator[datetime]:
        if self.seconds is None:
            return self._by_cron(moment)
        interval = timedelta(seconds=self.seconds)
        if interval % DAY:
            return (_EPOCH + number * interval for number in count((moment - _EPOCH) // interval))
        # Whole days follow the calendar, or a clock change could give a date twice. Day 1 was a Monday.
        today = self.local(moment).toordinal()
        days = count(today - (today - 1) % interval.days, interval.days)
        return (self.start_of(date.fromordinal(day)) for day in days)

    def _by_cron(self, moment: datetime) -> Iterator[datetime]:
        from cronsim import CronSim

        minute, hour, *days = str(self.cron).split()
        if hour != "*":
            # cronsim drops or doubles a run at a clock change if one of these fields starts with a star. That is
            # right only for a schedule that runs in every hour.
            minute, hour = minute.replace("*", "0-59"), hour.replace("*", "0-23")
        found = CronSim(" ".join([minute, hour, *days]), self.local(moment))
        return (due for due in found if self.weekdays is None or f"{due:%w}" in self.weekdays)


def _from_celery(when: crontab) -> tuple[str, str | None]:
    """Cron text, and any days of the week to apply on top. Celery wants both kinds of day to match, and cron either."""

    def field(values: set[int], size: int) -> str:
        return "*" if len(values) == size else ",".join(map(str, sorted(values)))

    start = [field(when.minute, 60), field(when.hour, 24), field(when.day_of_month, 31), field(when.month_of_year, 12)]
    weekdays = field(when.day_of_week, 7)
    if "*" in (start[2], weekdays):
        return " ".join([*start, weekdays]), None
    return " ".join([*start, "*"]), weekdays


def zone_name(zone: object, what: str) -> str:
    try:
        return ZoneInfo(str(zone)).key
    except (KeyError, ValueError, OSError):
        raise DefinitionError(
            f'{what} is {zone!r:.80}, which names no time zone. Give the schedule one, as in timezone="Europe/Berlin".'
        ) from None
