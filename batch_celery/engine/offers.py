"""Finding ready units for a node.

Taking an offer only hides the unit from other nodes for a while. Ownership comes with the claim, in the process that
runs it, so an offer that is dropped or taken twice costs nothing but time.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from batch_celery.engine import errands
from batch_celery.engine.extensions import Extension, awaited_executions
from batch_celery.engine.repository import Repository
from batch_celery.engine.sleeping import WAKE_IN
from batch_celery.engine.units import ERRAND, OFFER_COLUMNS, Offer
from batch_celery.model.settings import LOCAL
from batch_celery.model.status import Status
from batch_celery.model.step_keys import LISTENER
from batch_celery.repository.columns import now, position_in
from batch_celery.repository.schema import Phase, executions, units


def list_steps(keys_by_job: Mapping[str, Iterable[str]]) -> str:
    """The steps that a node has, as one text.

    One SQL parameter for each step would slow every claim. The separators are safe, since names have no tab or newline.
    """
    return "".join(_line(job_name, key) for job_name, keys in keys_by_job.items() for key in keys)


def _line(job_name: str, key: str) -> str:
    return f"\n{job_name}\t{key}\n"


# A literal, so that a prepared plan can use the partial index.
_IS_READY = units.c.phase == sa.literal_column(f"'{Phase.READY}'")
_FORM = sa.case((units.c.partition_name.is_(None), " step\n"), else_=" partition\n")
_STEP_LINE = "\n" + units.c.job_name + "\t" + units.c.step_name + " " + units.c.kind + _FORM
"""In SQL: what `_line` makes of a unit's job and `step_key`."""
_IS_STOPPING = sa.select(executions.c.status).where(
    executions.c.id == units.c.execution_id
).scalar_subquery() == sa.literal(Status.STOPPING.value)


@dataclass(frozen=True)
class ClaimFilter:
    """What a node can run."""

    node_id: str
    jobs: tuple[str, ...]
    steps: str
    """What `list_steps` makes of its jobs."""
    queues: tuple[str, ...]
    takes_default: bool
    root_id: int | None = None
    """Set for a worker that serves one execution and its children only."""

    def covers(self, offer: Offer) -> bool:
        listens = self.takes_default if offer.queue is None else offer.queue in self.queues
        has_step = offer.step_key is None or _line(offer.job_name, offer.step_key) in self.steps
        return listens and offer.job_name in self.jobs and has_step


class Start(Enum):
    """Where a search starts. SAME_TURN and NEXT_TURN refer to the last unit taken, and keep to its priority."""

    HEAD = auto()
    ERRANDS = auto()
    """From the head, but it ends before the first step."""
    SAME_TURN = auto()
    """Later units of its turn. That is fast, since it starts past the dead index entries of ended units."""
    NEXT_TURN = auto()
    """Units of later turns, unless any unit of a higher priority is due."""


def place_of(last: Offer) -> dict[str, int]:
    """The parameters of a search that does not start at the head."""
    return {"of_priority": last.priority, "in_turn": last.turn, "after": last.id}


_ORDER = (units.c.priority.desc(), units.c.turn, units.c.id)
_SAME_PRIORITY = units.c.priority == sa.bindparam("of_priority")
_SAME_TURN = (_SAME_PRIORITY, units.c.turn == sa.bindparam("in_turn"), units.c.id > sa.bindparam("after"))


@lru_cache(maxsize=16)
def due_units(claim_filter: ClaimFilter, extensions: tuple[Extension, ...], start: Start) -> sa.Select[int]:
    """A query for the ids of the ready units that a node can run: by priority, then by turn, then by age."""
    on_queue = [units.c.queue == queue for queue in claim_filter.queues]
    on_queue += [units.c.queue.is_(None)] * claim_filter.takes_default
    query = sa.select(units.c.id).where(
        _IS_READY,
        units.c.handler == sa.bindparam("by_handler"),
        units.c.offer_at <= now(),
        units.c.job_name.in_([sa.literal(job) for job in claim_filter.jobs]),
        sa.or_(sa.false(), *on_queue),
        # Any worker may take a stopping job's step. Otherwise a step that no worker has could never be stopped.
        sa.or_(position_in(sa.literal(claim_filter.steps), _STEP_LINE) > 0, units.c.kind == LISTENER, _IS_STOPPING),
        sa.or_(units.c.node_id.is_(None), units.c.node_id == claim_filter.node_id),
    )
    if claim_filter.root_id is not None:
        query = query.where(
            units.c.root_id.in_(_roots_under(claim_filter.root_id, extensions)) | (units.c.kind == ERRAND)
        )
    if start is Start.ERRANDS:
        query = query.where(units.c.priority == errands.PRIORITY)
    elif start is Start.SAME_TURN:
        query = query.where(*_SAME_TURN)
    elif start is Start.NEXT_TURN:
        higher = query.where(units.c.priority > sa.bindparam("of_priority")).order_by(*_ORDER).limit(1)
        none_higher = higher.correlate(None).scalar_subquery().is_(None)
        query = query.where(_SAME_PRIORITY, units.c.turn > sa.bindparam("in_turn"), none_higher)
    return query.order_by(*_ORDER).limit(sa.bindparam("count", type_=sa.Integer))


def _roots_under(root_id: int, extensions: Sequence[Extension]) -> sa.Select[int]:
    """A root execution, and the executions that the steps in its tree wait for, however deep."""
    start = sa.select(executions.c.id).where(executions.c.id == root_id).correlate(None)
    if (awaited := awaited_executions(extensions)) is None:
        return start
    roots, steps = start.cte("roots", recursive=True, nesting=True), units.alias("waiting_step")
    below = (
        sa.select(awaited.c.execution_id)
        .join_from(roots, steps, sa.and_(steps.c.phase == Phase.WAITING, steps.c.root_id == roots.c.id))
        .join(awaited, awaited.c.instance_id == steps.c.instance_id)
    )
    return sa.select(roots.union(below.correlate(None)).c.id)


class Taken(NamedTuple):
    offers: list[Offer]
    wake_in: float | None
    """The seconds until a sleeping unit is due. The same statement finds it out, so an idle node runs no other."""


_HIDE = units.update().values(offer_at=now(sa.bindparam("hide_for", type_=sa.Double)))


@lru_cache(maxsize=8)
def _take_at_once(due: sa.Select[Any]) -> sa.Executable:
    """Each row has an offer and then `wake_in`. Without offers there is one row, whose offer is all NULLs."""
    chosen = due.with_for_update(skip_locked=True, key_share=True).cte("chosen")
    taken = _HIDE.where(units.c.id == chosen.c.id).returning(*OFFER_COLUMNS).cte("taken")
    alarm = sa.select(WAKE_IN.label("wake_in")).subquery("alarm")
    return sa.select(taken, alarm.c.wake_in).select_from(alarm.outerjoin(taken, sa.true()))


@lru_cache(maxsize=8)
def _look(due: sa.Select[Any]) -> sa.Executable:
    return sa.select(due.limit(1).scalar_subquery(), WAKE_IN)


def take(
    repository: Repository,
    claim_filter: ClaimFilter,
    handler: str,
    count: int,
    start: Start = Start.HEAD,
    last: Offer | None = None,
) -> Taken:
    """Take up to `count` offers, in the order of `due_units`. `last` is the unit that `start` refers to."""
    due = due_units(claim_filter, repository.extensions, start)
    values = {"by_handler": handler, "count": count}
    if last is not None and start is not Start.HEAD:
        values |= place_of(last)
    hidden = {"hide_for": repository.settings.rescue_after}
    with repository.read() as connection:
        if repository.main.dialect.can_select_and_update_at_once:
            rows = connection.execute(_take_at_once(due), values | hidden).all()
            offers = [Offer(*row[:-1]) for row in rows if row.id is not None]
            return Taken(sorted(offers, key=lambda offer: (-offer.priority, offer.turn, offer.id)), rows[0].wake_in)
        # Look first, so that a poll which finds nothing begins no transaction.
        first, wake_in = connection.execute(_look(due), values).one()
        if first is None:
            return Taken([], wake_in)
    with repository.main.transaction(wait=not repository.main.dialect.has_one_writer) as connection:
        query = due.with_only_columns(*OFFER_COLUMNS).with_for_update(skip_locked=True)
        offers = [Offer(*row) for row in connection.execute(query, values)]
        # One by one: given a list, MySQL may scan the table and wait for other rows' locks.
        for offer in offers:
            connection.execute(_HIDE.where(units.c.id == offer.id), hidden)
    return Taken(offers, wake_in)


# In the order of the index, so that finding the first reads no other.
_LOCAL = (
    sa.select(*OFFER_COLUMNS)
    .where(_IS_READY, units.c.handler == LOCAL, units.c.node_id == sa.bindparam("node"), units.c.offer_at <= now())
    .order_by(*_ORDER)
    .limit(1)
)
_LOCAL_AFTER = _LOCAL.where(*_SAME_TURN)


def next_local(repository: Repository, node_id: str) -> Offer | None:
    """The next unit of the jobs that a `job.run` keeps for itself."""
    with repository.read() as connection:
        row = connection.execute(_LOCAL, {"node": node_id}).first()
    return None if row is None else Offer(*row)


def next_local_partition(repository: Repository, node_id: str, last: Offer) -> Offer | None:
    """The partition after `last`. Starting there skips the dead index entries that ended units leave behind."""
    if last.partition_name is None:
        return None
    with repository.read() as connection:
        row = connection.execute(_LOCAL_AFTER, {"node": node_id, **place_of(last)}).first()
    same_step = row is not None and (row.execution_id, row.step_name) == (last.execution_id, last.step_name)
    return Offer(*row) if row is not None and same_step else None
