"""Checks that a job which does not move says why."""

import time
import traceback

import sqlalchemy as sa

from batch_celery import RepositoryUnavailable

# The promise is for a minute, with intervals that are several times as long as the soak's.
SECONDS_STILL = 20
# A job that is just getting under way again has nothing to say, so one look is not enough.
SECONDS_UNEXPLAINED = 5

PROGRESS = sa.text(
    "SELECT job.id, count(*), count(unit.ended_at), sum(unit.commit_count) "
    "FROM batch_execution job JOIN batch_unit unit ON unit.root_id = job.id "
    "WHERE job.ended_at IS NULL AND job.root_id IS NULL GROUP BY job.id"
)


class Standstills:
    def __init__(self, cluster, problems):
        self.cluster, self.problems = cluster, problems
        self.watching = True
        self.explained = set()
        self._since, self._unexplained = {}, {}

    def watch(self):
        while self.watching:
            try:
                self._look()
            except (RepositoryUnavailable, sa.exc.OperationalError, sa.exc.InternalError):
                pass  # The last is what psycopg makes of a pooler that has just lost its server.
            except Exception:
                self.problems.append(f"The look at standstills met an error: {traceback.format_exc()}")
            time.sleep(1)

    def _look(self):
        with self.cluster.db.connect() as connection:
            states = list(map(tuple, connection.execute(PROGRESS)))
        for state in states:
            if (still := time.monotonic() - self._since.setdefault(state, time.monotonic())) < SECONDS_STILL:
                continue
            if self.cluster.batch.execution(state[0]).waiting_for:
                self.explained.add(state)
                self._unexplained.pop(state, None)
            elif still - self._unexplained.setdefault(state, still) > SECONDS_UNEXPLAINED:
                self._unexplained[state] = float("inf")
                moment = time.strftime("%T")
                self.problems.append(f"At {moment}, execution {state[0]} had been still for {still:.0f} s in silence.")
