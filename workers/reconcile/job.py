"""The steps and the flow."""

from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import pydantic
import sqlalchemy as sa

from batch_celery import Chunk, Flow, NotIdentifying, Partitioned, Skip, Split, StepContext, current_step, fail, tasklet
from batch_celery.items import CsvReader, CsvWriter, SqlReader, TableWriter
from workers.app import batch
from workers.reconcile import sample
from workers.reconcile.sample import money
from workers.reconcile.tables import breaks, ledger, metadata, statement

Row = dict[str, Any]


def last_business_day() -> date:
    today = date.today()
    return today - timedelta(days={0: 3, 6: 2}.get(today.weekday(), 1))


class ReconcileParams(pydantic.BaseModel):
    day: date = pydantic.Field(default_factory=last_business_day)
    payments: int = pydantic.Field(default=50_000, ge=1, le=1_000_000)
    damaged: int = pydantic.Field(default=12, ge=0, description="Unreadable lines. More than 100 fail the job.")
    folder: Annotated[Path, NotIdentifying] = Path("reconciliations")


@dataclass
class StatementLine:
    reference: str
    settled_on: date
    amount: Decimal


# DDL on MySQL commits by itself.
@tasklet(transactional=False, transferable=True)
def create_tables(ctx: StepContext) -> None:
    metadata.create_all(ctx.connection)


@tasklet(transferable=True)
def generate(ctx: StepContext) -> None:
    """Stands in for the shop that books the payments, and for the download from the bank."""
    run, day = ctx.execution_id, ctx.params.day
    folder = ctx.params.folder.resolve() / f"{day}-{run}"
    booked = sample.payments(day, ctx.params.payments)
    sample.write_statement(folder / "statement.csv", day, booked, ctx.params.damaged)
    ctx.connection.execute(ledger.insert(), [{"run": run, "reference": key, "cents": booked[key]} for key in booked])
    ctx.job_state.update(run=run, folder=folder)


def to_cents(line: StatementLine) -> Row:
    cents = line.amount * 100
    if cents % 1:
        raise ValueError(f"{line.amount} is not a whole number of cents")
    return {"run": current_step().job_state["run"], "reference": line.reference, "cents": int(cents)}


load_statement = Partitioned(
    Chunk(
        "load_statement",
        reader=CsvReader(lambda ctx: ctx.job_state["folder"] / "statement.csv", StatementLine),
        processor=to_cents,
        writer=TableWriter(statement),
        skip=Skip(ValueError, total_limit=100, exit_code="COMPLETED WITH SKIPS"),
        transferable=True,
    ),
    grid_size=4,
)


@tasklet(transferable=True)
def note_rejects(ctx: StepContext) -> None:
    ctx.job_state["rejected_lines"] = rejected = ctx.steps["load_statement"].totals.skipped
    ctx.log.warning("%s lines of the statement are unreadable, so their payments will show as unpaid.", rejected)


@tasklet(transferable=True)
def alert(ctx: StepContext) -> None:
    ctx.log.error("The statement of %s could not be loaded.", ctx.params.day)


def beside(ours: sa.Table, theirs: sa.Table, ctx: StepContext) -> sa.Select[Any]:
    """Each of this run's rows in one table, with the other table's amount for it or NULL."""
    same = sa.and_(theirs.c.run == ours.c.run, theirs.c.reference == ours.c.reference)
    other = sa.select(theirs.c.cents).where(same).scalar_subquery()
    return sa.select(ours, other.label("other_cents")).where(ours.c.run == ctx.job_state["run"])


def check_payment(row: Row) -> Row | None:
    if row["other_cents"] == row["cents"]:
        return None
    kind = "unpaid" if row["other_cents"] is None else "wrong amount"
    return a_break(row, kind, ledger_cents=row["cents"], bank_cents=row["other_cents"] or 0)


def check_receipt(row: Row) -> Row | None:
    return a_break(row, "unknown", ledger_cents=0, bank_cents=row["cents"]) if row["other_cents"] is None else None


def a_break(row: Row, kind: str, **amounts: int) -> Row:
    return {"run": row["run"], "reference": row["reference"], "kind": kind, **amounts}


match_ledger = Chunk(
    "match_ledger",
    reader=SqlReader(lambda ctx: beside(ledger, statement, ctx), key=[ledger.c.reference]),
    processor=check_payment,
    writer=TableWriter(breaks),
    transferable=True,
)
match_statement = Chunk(
    "match_statement",
    reader=SqlReader(lambda ctx: beside(statement, ledger, ctx), key=[statement.c.reference]),
    processor=check_receipt,
    writer=TableWriter(breaks),
    transferable=True,
)


def to_report_line(row: Row) -> Row:
    amounts = {"ledger": money(row["ledger_cents"]), "bank": money(row["bank_cents"])}
    return {"reference": row["reference"], "kind": row["kind"], **amounts}


export_breaks = Chunk(
    "export_breaks",
    reader=SqlReader(lambda ctx: sa.select(breaks).where(breaks.c.run == ctx.job_state["run"])),
    processor=to_report_line,
    writer=CsvWriter(
        lambda ctx: ctx.job_state["folder"] / "breaks.csv", columns=["reference", "kind", "ledger", "bank"]
    ),
    transferable=True,
)


@tasklet(transferable=True)
def balance(ctx: StepContext) -> None:
    """The breaks must explain the whole difference, which they would not if a row were lost or written twice."""

    def total(column: sa.Column[int]) -> Decimal:
        query = sa.select(sa.func.sum(column)).where(column.table.c.run == ctx.job_state["run"])
        return money(int(ctx.connection.scalar(query) or 0))

    booked, settled = total(ledger.c.cents), total(statement.c.cents)
    explained = total(breaks.c.ledger_cents) - total(breaks.c.bank_cents)
    if booked - settled != explained:
        raise ValueError(f"Ledger and bank differ by {booked - settled}, but the breaks explain {explained}.")
    found = ctx.steps["export_breaks"].totals.written
    ctx.job_state.update(booked=booked, settled=settled, difference=explained, breaks=found)


match = Split(match_ledger, match_statement, name="match")

reconcile = batch.job(
    "reconcile",
    Flow(create_tables, generate, load_statement)
    .on(load_statement, {"COMPLETED": match, "COMPLETED WITH SKIPS": note_rejects, "*": fail(after=alert)})
    .chain(note_rejects, match, export_breaks, balance),
    params=ReconcileParams,
)
