"""The order of a job's instances, for `ctx.last_run`.

Instances whose identifying parameters hold a date or a time are in the order of that, so that running an old day
neither sees a later day's watermark nor moves it back. Others are in the order of their launch. A job with
`last_run_per` has one such series for each value of those parameters.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.model import codec
from batch_celery.model.text import without_secrets
from batch_celery.repository.columns import AnyRow
from batch_celery.repository.schema import instances

UNDATED = datetime.min.replace(tzinfo=UTC)
NEAR = timedelta(days=1)
_ISO_START = re.compile(r"\d{4}-\d\d(-\d\d|$)")


class Place(NamedTuple):
    """Where an instance stands among those of its job."""

    moment: datetime
    instance_id: int
    identifying: str
    series: str

    @classmethod
    def of(cls, row: AnyRow | tuple[int, str], per: Sequence[str]) -> "Place":
        """The row starts with an instance's id and its identifying parameters."""
        values = codec.loads(row[1])
        series = codec.canonical({name: values.get(name) for name in per}) if per else ""
        return cls(max(map(_moment, values.values()), default=UNDATED), row[0], row[1], series)

    def __str__(self) -> str:
        return f"{without_secrets(codec.loads(self.identifying))!r:.200}"

    def undated_names(self) -> list[str]:
        """Its identifying parameters that say nothing about its order."""
        return sorted(name for name, value in codec.loads(self.identifying).items() if _moment(value) == UNDATED)

    def peers(self, rows: Iterable[AnyRow], per: Sequence[str]) -> list["Place"]:
        """The places of those rows that are in its series."""
        return [place for row in rows if (place := Place.of(row, per)).series == self.series]

    def precedes(self, other: "Place") -> bool:
        # A day that is run again as a new instance is to repeat its work, so it must not go on from itself.
        return self < other and (
            self.moment < other.moment
            or codec.canonical(codec.loads(self.identifying)) != codec.canonical(codec.loads(other.identifying))
        )

    def may_be_near(self) -> sa.ColumnElement[bool]:
        """A condition that every instance meets whose moment is at most `NEAR` before this one, in any time zone."""
        today = self.moment.astimezone(UTC).toordinal()
        days = [date.fromordinal(each) for each in range(max(1, today - 2), min(today + 1, date.max.toordinal()) + 1)]
        texts = [day.isoformat() for day in days] + [f'{day.isoformat()[:7]}"' for day in days if day.day == 1]
        return sa.or_(*map(instances.c.params.contains, texts))


def _moment(value: object) -> datetime:
    # A job with no model of its parameters gets text from a command line.
    if isinstance(value, str) and (found := _ISO_START.match(value)):
        with suppress(ValueError):
            value = datetime.fromisoformat(value if found[1] else f"{value}-01")
    if not isinstance(value, date):
        return UNDATED
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
