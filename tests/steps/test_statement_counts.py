"""What each further chunk, step and partition asks of PostgreSQL. On a real network, these are the cost."""

import threading
from collections import Counter

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Flow, Partitioned, Status, Tasklet
from batch_celery.items import TableWriter

pytestmark = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)

# job.run's own look for the next unit. A worker's process has kept it, or finds it in the claim.
LOOKING = "SELECT batch_unit.id, batch_unit.attempt, batch_unit.execution_id"


@pytest.fixture
def cost_of_one_more(batch):
    """The statements by first word, as the difference between a job of twenty pieces and one of ten."""
    seen, thread = Counter(), threading.get_ident()

    def on_statement(connection, cursor, statement, *_):
        if threading.get_ident() == thread and not statement.startswith(LOOKING):
            seen[statement.split()[0]] += 1

    def on_commit(connection):
        seen["COMMIT"] += 1

    def run(name, flow):
        seen.clear()
        assert batch.job(name, flow).run().status is Status.COMPLETED
        return seen.copy()

    def measure(make):
        run("warm", make(2))
        sa.event.listen(batch.repository.main.engine, "before_cursor_execute", on_statement)
        sa.event.listen(batch.repository.main.engine, "commit", on_commit)
        few, many = run("few", make(10)), run("many", make(20))
        return {word: count / 10 for word, count in (many - few).items()}

    return measure


def nothing(ctx):
    pass


def test_a_chunk_is_one_transaction_of_its_write_and_one_update(cost_of_one_more, db):
    with db.begin() as connection:
        connection.execute(sa.text("CREATE TABLE numbers (n INTEGER)"))

    def make(chunks):
        rows = [{"n": n} for n in range(chunks * 50)]
        return Chunk("load", reader=lambda ctx: rows, resume="count", writer=TableWriter("numbers"), size=50)

    assert cost_of_one_more(make) == {"BEGIN": 1, "COPY": 1, "UPDATE": 1, "COMMIT": 1}


def test_a_step_is_a_claim_and_one_transaction(cost_of_one_more):
    cost = cost_of_one_more(lambda steps: Flow(*(Tasklet(f"step{n}", nothing) for n in range(steps))))

    assert cost == {"BEGIN": 1, "SELECT": 1, "UPDATE": 3, "INSERT": 1, "COMMIT": 1}


def test_a_partition_is_a_claim_and_one_statement(cost_of_one_more):
    def make(partitions):
        return Partitioned(Tasklet("part", nothing), lambda ctx, _: {str(n): {} for n in range(partitions)})

    assert cost_of_one_more(make) == {"UPDATE": 1, "WITH": 1}
