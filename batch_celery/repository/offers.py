"""Finding ready units for a node.

Taking an offer only hides the unit from other nodes for a while. Ownership comes with the claim, in the process that
runs it, so an offer that is dropped or taken twice costs nothing but time.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from batch_celery.model.caching import cached_property
from batch_celery.model.settings import LOCAL
from batch_celery.repository import members
from batch_celery.repository.columns import now
from batch_celery.repository.schema import READY, units
from batch_celery.repository.store import Repository
from batch_celery.repository.units import OFFER_COLUMNS, Offer


@dataclass(frozen=True)
class Reach:
    """What a node can run."""

    node_id: str
    jobs: tuple[str, ...]
    queues: tuple[str, ...]
    takes_default: bool
    root_id: int | None = None
    """Set for a worker that serves one execution and its children only."""

    @cached_property
    def due(self) -> sa.Select[Any]:
        on_queue = [units.c.queue == queue for queue in self.queues] + [units.c.queue.is_(None)] * self.takes_default
        return (
            sa.select(units.c.id)
            .where(
                # A literal, so that a prepared plan can use the partial index.
                units.c.phase == sa.literal_column(f"'{READY}'"),
                units.c.handler == sa.bindparam("by_handler"),
                units.c.offer_at <= now(),
                units.c.job_name.in_([sa.literal(job) for job in self.jobs]),
                sa.or_(sa.false(), *on_queue),
                sa.true() if self.root_id is None else units.c.root_id.in_(members.roots_under(self.root_id)),
                sa.or_(units.c.node_id.is_(None), units.c.node_id == self.node_id),
            )
            .order_by(units.c.priority.desc(), units.c.id)
            .limit(sa.bindparam("count", type_=sa.Integer))
        )

    @cached_property
    def following(self) -> sa.Select[Any]:
        """The due units behind a given one. Seeking to it skips the index entries that ended units leave behind."""
        return self.due.where(
            units.c.priority == sa.bindparam("of_priority"),
            units.c.id > sa.bindparam("after"),
            units.c.time_limit.is_(None),
            units.c.soft_time_limit.is_(None),
        )

    def covers(self, offer: Offer) -> bool:
        return offer.job_name in self.jobs and (
            self.takes_default if offer.queue is None else offer.queue in self.queues
        )

    @cached_property
    def take_at_once(self) -> sa.Update:
        chosen = self.due.with_for_update(skip_locked=True, key_share=True).cte("chosen")
        return _HIDE.where(units.c.id == chosen.c.id).returning(*OFFER_COLUMNS)


_HIDE = units.update().values(offer_at=now(sa.bindparam("hide_for", type_=sa.Double)))


def take(repository: Repository, reach: Reach, handler: str, count: int) -> list[Offer]:
    """Take up to `count` offers, by priority and then by age."""
    values = {"by_handler": handler, "count": count}
    hidden = {"hide_for": repository.settings.rescue_after}
    with repository.read() as connection:
        if repository.main.is_postgresql:
            rows = connection.execute(reach.take_at_once, values | hidden)
            return sorted((Offer(*row) for row in rows), key=lambda offer: (-offer.priority, offer.id))
        # An idle poll only reads.
        if connection.execute(reach.due, values).first() is None:
            return []
    with repository.main.transaction(wait=not repository.main.is_sqlite) as connection:
        query = reach.due.with_only_columns(*OFFER_COLUMNS).with_for_update(skip_locked=True)
        offers = [Offer(*row) for row in connection.execute(query, values)]
        # One by one: given a list, MySQL may scan the table and wait for other rows' locks.
        for offer in offers:
            connection.execute(_HIDE.where(units.c.id == offer.id), hidden)
    return offers


def next_local(repository: Repository, node_id: str) -> Offer | None:
    """The next unit of the jobs that a `job.run` keeps for itself."""
    mine = (units.c.phase == READY, units.c.handler == LOCAL, units.c.node_id == node_id, units.c.offer_at <= now())
    with repository.read() as connection:
        row = connection.execute(sa.select(*OFFER_COLUMNS).where(*mine).order_by(units.c.id).limit(1)).first()
    return None if row is None else Offer(*row)
