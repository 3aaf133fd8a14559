"""What a `Cluster`'s workers run. As a script, it calls `run` or `launch` on a job and prints what came of it."""

import json
import os
import sys

import sqlalchemy as sa
from celery import signals

from batch_celery import LaunchRefused
from tests.support import cluster_jobs, traps

STATEMENTS = {
    "UPDATE batch_checkpoint SET fence": "raising the fence",
    "INSERT INTO batch_attempt": "recording a loss",
    "batch_unit.node_id, batch_unit.phase, batch_unit.handler, batch_unit.pid": "sweeping",
    "INSERT INTO batch_execution": "adding an execution",
}
FOLDER = os.getcwd()


@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def after_statement(connection, cursor, statement, *_):
    for part, place in STATEMENTS.items():
        if part in statement:
            traps.pass_by(FOLDER, place)


@signals.before_task_publish.connect
def before_message(headers, **_):
    partition = headers["argsrepr"].strip("()").partition("partition=")[2]
    traps.pass_by(FOLDER, f"message for partition {partition}" if partition else "message")


sa.event.listen(sa.Engine, "commit", cluster_jobs.on_commit)
batch = cluster_jobs.build(**json.loads(os.environ["CLUSTER"]))
app = batch.app

if __name__ == "__main__":
    method, job, params = sys.argv[1], batch.jobs[sys.argv[2]], json.loads(sys.argv[3])
    traps.pass_by(params["folder"], f"start of {sys.argv[4]}")
    try:
        print("accepted", getattr(job, method)(params).id)
    except LaunchRefused as refusal:
        print("refused", type(refusal).__name__)
