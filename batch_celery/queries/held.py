"""Which limits hold an execution back, in sentences."""

from collections.abc import Iterator

import sqlalchemy as sa

from batch_celery.engine import permits
from batch_celery.engine.permits import Needs
from batch_celery.engine.repository import Repository
from batch_celery.model.text import redact, without_secrets
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.queries.open_units import in_family
from batch_celery.repository.schema import Phase, units

_HOLDERS_SHOWN = 5


def reasons(repository: Repository, record: ExecutionRecord) -> list[str]:
    """What the execution waits for, or its child jobs. Empty unless one of them is held."""
    with repository.read() as connection:
        query = sa.select(units.c.execution_id).where(units.c.phase == Phase.HELD, in_family(connection, record))
        if not (held := set(connection.scalars(query))):
            return []
        return [
            sentence
            for _, needs in sorted(permits.needs_of(repository, connection, held).items())
            for sentence in list(_full_limits(connection, needs)) or [_not_looked_at(needs)]
        ]


def _full_limits(connection: sa.Connection, needs: Needs) -> Iterator[str]:
    for scope, limit in needs.limits.items():
        takers = permits.takers(connection, scope, needs.execution_id)
        if not takers.fill(limit) or needs.execution_id in takers.running:
            continue
        values = ", ".join(f"{name}={without_secrets(needs.params.get(name), name)!s:.200}" for name in limit.per)
        uses = [("taken by", takers.running), ("reserved for", takers.reserving)]
        ahead = permits.count_ahead(connection, scope, needs.execution_id)
        yield redact(
            f"Job {needs.job_name!r} is waiting for {limit!r}{f' with {values}' if values else ''}, "
            f"which is {', and '.join(f'{use} {_name(ids)}' for use, ids in uses if ids)}."
            + (f" {ahead:,} earlier {'launch waits' if ahead == 1 else 'launches wait'} for it too." if ahead else "")
        )


def _name(ids: list[int]) -> str:
    more = f" and {len(ids) - _HOLDERS_SHOWN:,} more" if len(ids) > _HOLDERS_SHOWN else ""
    return f"execution{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:_HOLDERS_SHOWN]))}{more}"


def _not_looked_at(needs: Needs) -> str:
    return f"Job {needs.job_name!r} has room under its limits. Any running worker lets it start within a few seconds."
