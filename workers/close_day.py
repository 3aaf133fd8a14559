"""`close_day` is a pipeline: it reconciles a day, chases any breaks, and signs the day off.

`workers/schedule.py` has it run each business night. Its `reconcile` is the same instance as a launch by hand for that
day. Whichever comes first does the work.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from batch_celery import StepContext, tasklet
from batch_celery.pipelines import After, Member, Pipeline, Rerun
from workers.app import batch
from workers.reconcile.job import ReconcileParams, reconcile


def reconciled(ctx: StepContext) -> Mapping[str, Any]:
    """The figures of the reconciliation with this step's parameters."""
    same = ("day", "payments", "damaged")
    return next(
        each.job_state
        for each in batch.executions(reconcile.name, status="COMPLETED", limit=1_000)
        if all(each.params[name] == ctx.params[name] for name in same)
    )


@tasklet(transferable=True)
def write_letter(ctx: StepContext) -> None:
    figures = reconciled(ctx)
    letter = (
        f"Please explain the {figures['breaks']} breaks of {ctx.params.day}, which come to {figures['difference']}.\n"
    )
    Path(figures["folder"], "letter.txt").write_text(letter)


@tasklet(transferable=True)
def write_summary(ctx: StepContext) -> None:
    figures = reconciled(ctx)
    summary = (
        f"{ctx.params.day}: booked {figures['booked']}, settled {figures['settled']}, {figures['breaks']} breaks.\n"
    )
    Path(figures["folder"], "summary.txt").write_text(summary)


chase_breaks = batch.job("chase_breaks", write_letter, params=ReconcileParams)
sign_off = batch.job("sign_off", write_summary, params=ReconcileParams)

close_day = Pipeline(
    batch,
    "close_day",
    [
        Member(reconcile, triggers=[Rerun(limit=2, delay=5)]),
        Member(chase_breaks, after=After(reconcile, when=lambda run, params: run.job_state["breaks"] > 0)),
        # "final" lets it go on if there was nothing to chase.
        Member(sign_off, after=[reconcile, After(chase_breaks, select="final")]),
    ],
    params=ReconcileParams,
)
