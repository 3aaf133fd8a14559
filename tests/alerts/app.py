"""The app of a `Cluster`, with receivers that note each signal in the file "heard"."""

from batch_celery import Partitioned, Tasklet, signals
from batch_celery.pipelines import Pipeline
from tests.support import cluster_jobs, traps
from tests.support.cluster_app import FOLDER, app, batch

__all__ = ["app"]

batch.job("slow", Tasklet("a", cluster_jobs.note, queue="unserved"), deadline=0.3)
batch.job("polled", Tasklet("polled", cluster_jobs.note, handler="database"))
Pipeline(batch, "night", [batch.jobs["note"]])
batch.job("long", Partitioned(Tasklet("part", cluster_jobs.note_in_turn), cluster_jobs.split))


@signals.job_completed.connect
@signals.job_failed.connect
@signals.job_stopped.connect
@signals.job_late.connect
def note(signal, sender, execution, **_):
    traps.pass_by(FOLDER, signal.name)
    with open(f"{FOLDER}/heard", "a") as file:
        print(signal.name, sender, execution.error.type if execution.error else execution.status, file=file)
