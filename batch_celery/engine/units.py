"""A unit of work as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.model.results import Outcome
from batch_celery.model.step_keys import LISTENER, step_key
from batch_celery.model.stored import Format
from batch_celery.model.text import redact
from batch_celery.repository.schema import Phase, units

# A unit's stage says what its next claim does. An auxiliary unit has the stages that its extension gives it.
RUN = "run"
RESUME = "resume"
"""Like RUN, for a unit that has slept and has `after_step` listeners. To stop it, a worker must call those."""
CLOSE = "close"
"""Its partitions, flow or child job have ended as `verdict`. User code runs once more, and may change the outcome."""
SETTLE = "settle"
"""It is to end as `verdict`. First a worker must fence its last owner out of the step database."""

ERRAND = "errand"
"""The kind of an auxiliary unit that belongs to no execution; see `errands`."""

# A partition's pacing says what its end sets going. It is None if the whole plan was offered at once, or is ordered.
LIMITED = "limited"
"""Its plan has a `max_parallel`. Its end makes the first waiting partition ready."""
SENT = "sent"
UNSENT = "unsent"
"""Its plan has a window of messages. Its end sends the message of the first partition that is UNSENT."""

_STAGE = Format("unit's stage")
_STAGES = {stage: stage for stage in (RUN, RESUME, CLOSE, SETTLE)}


class Offer(NamedTuple):
    """The part of a `Unit` that is needed to send it to a worker. It is void once the unit has been claimed again.

    Each field is the column of the same name, so `Offer(*row)` fits a row that was selected with `OFFER_COLUMNS`.
    """

    id: int
    attempt: int
    execution_id: int
    job_name: str
    step_name: str
    partition_name: str | None
    queue: str | None
    priority: int
    time_limit: float | None
    soft_time_limit: float | None
    kind: str

    @property
    def step_key(self) -> str | None:
        """What a worker must have besides the job."""
        return None if self.kind == LISTENER else step_key(self.step_name, self.kind, self.partition_name)

    @property
    def turn(self) -> int:
        """Ready units of one priority take turns by this column. All units that are not partitions share turn 0."""
        return 0 if self.partition_name is None else self.execution_id


@dataclass(slots=True)
class Unit:
    """A row of batch_unit as it was read. `Unit(*row)` fits a row that was selected with `UNIT_COLUMNS`."""

    id: int
    attempt: int
    execution_id: int
    job_name: str
    step_name: str
    partition_name: str | None
    queue: str | None
    priority: int
    time_limit: float | None
    soft_time_limit: float | None
    root_id: int
    instance_id: int
    parent_id: int | None
    partition_values: str | None
    kind: str
    lane: str
    start: int
    visit: int
    previous_step: str | None
    phase: str | None
    stage: str
    verdict: Outcome | None
    child_id: int | None
    handler: str
    transferable: bool
    has_step_database: bool
    stalls: int
    """How often it has lost its owner since its last commit."""
    node_id: str | None
    node_name: str | None
    pid: int | None
    task_id: str | None
    checkpoint: str | None
    claimed_at: datetime | None
    progress: float | None
    pacing: str | None

    @property
    def is_partition(self) -> bool:
        return self.partition_name is not None

    @property
    def is_auxiliary(self) -> bool:
        """Whether an extension queued it for one of its steps. The job's flow does not wait for such a unit."""
        return self.parent_id is not None and self.partition_name is None

    @property
    def is_errand(self) -> bool:
        return self.kind == ERRAND

    @property
    def offer(self) -> Offer:
        return Offer(**{name: getattr(self, name) for name in Offer._fields})

    def check_stage(self) -> None:
        """Raise SchemaMismatch if a later release has given it a stage that this one cannot run."""
        if not self.is_auxiliary:
            _STAGE.choose(self.stage, _STAGES)

    def __str__(self) -> str:
        return f"{self.job_name}.{self.step_name}" + (f"[{redact(self.partition_name)}]" if self.partition_name else "")


OFFER_COLUMNS = [units.c[name] for name in Offer._fields]
UNIT_COLUMNS = [units.c[field.name] for field in fields(Unit)]

# The units that a stop can end without a worker. One that has run on a step database is not among them, since it may
# have committed more there than the repository knows, unless its last commit put it to sleep.
STOPPABLE = sa.and_(
    units.c.phase.in_([Phase.READY, Phase.SLEEPING, Phase.HELD]),
    units.c.stage == RUN,
    sa.or_(~units.c.has_step_database, units.c.attempt == 0, units.c.wake_at.is_not(None)),
)

IS_AUXILIARY = sa.and_(units.c.parent_id.is_not(None), units.c.partition_name.is_(None))

_BY_ID = sa.select(*UNIT_COLUMNS).where(units.c.id == sa.bindparam("unit"))


def phase_of(table: sa.FromClause) -> sa.ColumnElement[str]:
    """The phase, in a form that no index matches.

    Use it when a unit is looked up by id. Given the plain column, PostgreSQL may scan all units in that phase.
    """
    return sa.func.coalesce(table.c.phase, sa.literal_column("''"))


def get_unit(connection: sa.Connection, unit_id: int) -> Unit:
    return Unit(*connection.execute(_BY_ID, {"unit": unit_id}).one())


def find_units(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Unit]:
    return [Unit(*row) for row in connection.execute(sa.select(*UNIT_COLUMNS).where(*conditions).order_by(units.c.id))]


def steps_of(instance_id: int) -> sa.ColumnElement[bool]:
    """An indexed condition for an instance's units, other than partitions and auxiliary units."""
    return sa.and_(units.c.instance_id == instance_id, units.c.parent_id.is_(None))


def partitions_of(instance_id: int, *parent_ids: int) -> sa.ColumnElement[bool]:
    return sa.and_(units.c.instance_id == instance_id, units.c.parent_id.in_(parent_ids))


def auxiliaries_of(step: Unit) -> sa.ColumnElement[bool]:
    return sa.and_(units.c.instance_id == step.instance_id, units.c.parent_id == step.id)


def edit_checkpoint(connection: sa.Connection, unit_id: int, edit: Callable[[str], str]) -> None:
    """Replace the checkpoint of a unit that has ended by what `edit` makes of it."""
    query = sa.select(units.c.checkpoint).where(units.c.id == unit_id).with_for_update()
    checkpoint = edit(connection.execute(query).scalar_one())
    connection.execute(units.update().filter_by(id=unit_id).values(checkpoint=checkpoint))


def lineage(connection: sa.Connection, instance_id: int, step_name: str, visit: int, up_to: int) -> list[int]:
    """The step executions that continued one another's work, up to and including the unit `up_to`."""
    same_work = sa.and_(units.c.step_name == step_name, units.c.visit == visit, units.c.id <= up_to)
    return list(connection.scalars(sa.select(units.c.id).where(steps_of(instance_id), same_work).order_by(units.c.id)))
