"""Another ORM can join the step's transaction through `Participant` alone."""

from contextlib import closing, suppress

from batch_celery import Skip, Tasklet
from batch_celery.errors import TransactionEnded
from batch_celery.runtime.context import claim_of
from batch_celery.runtime.transaction.participant import Participant
from tests.steps.ledger import numbers


class TinyOrm(Participant):
    """Sends its SQL on the driver's connection, and announces each new row once it has committed."""

    def __init__(self, on_commit=lambda ids: None):
        self.on_commit, self.transaction = on_commit, None
        self.pending, self.flushed, self.closed = [], [], 0

    def join(self, ctx):
        if (transaction := claim_of(ctx).transaction) is not self.transaction:
            self.transaction = transaction
            transaction.join(self)

    # As a listener, it joins before the step's code runs.
    before_step = before_chunk = join

    def execute(self, statement):
        with closing(self.transaction.connection.connection.cursor()) as cursor:
            self.transaction.before_statement(statement)
            cursor.execute(statement)

    def create(self, number):
        self.execute(f"INSERT INTO entries (id) VALUES ({number})")
        self.pending.append(number)

    def flush(self):
        self.flushed, self.pending = self.flushed + self.pending, []

    def undo(self):
        self.pending = []

    def savepoint(self):
        kept = len(self.flushed)
        return lambda: self.flushed.__delitem__(slice(kept, None))

    def after_commit(self):
        ids, self.flushed = self.flushed, []
        if ids:
            self.on_commit(ids)

    def after_rollback(self):
        self.flushed = []

    def close(self):
        self.closed += 1


def test_its_writes_follow_the_steps_skips_rollbacks_and_commits(batch, stored):
    announced, outages = [], [OSError("disk")]
    orm = TinyOrm(lambda ids: announced.append((ids, stored())))

    def process(number):
        orm.create(number)
        if number == 2:
            raise ValueError
        return number

    def write(items, ctx):
        if 4 in items:
            raise ValueError
        if 6 in items and outages:
            raise outages.pop()

    step = numbers(6, write, processor=process, size=3, skip=Skip(ValueError, limit=5), listeners=[orm])
    job = batch.job("job", step)

    assert (job.run().status, stored()) == ("FAILED", [1, 3])
    assert job.run().status == "COMPLETED"
    assert announced == [([1, 3], [1, 3]), ([5, 6], [1, 3, 5, 6])]
    assert orm.closed == 3  # The failed write of item 4 took one more claim, which wrote item by item.


def test_it_cannot_end_the_transaction(batch, stored):
    orm = TinyOrm()

    def commit_early(ctx):
        orm.create(1)
        with suppress(TransactionEnded):
            orm.execute("COMMIT")

    error = batch.job("job", Tasklet("step", commit_early, listeners=[orm])).run().error

    assert (error.type, stored()) == ("TransactionEnded", [])


def test_with_a_step_database_it_hears_of_a_commit_only_when_the_repository_has_it(sqlite_batch, tmp_path):
    seen = []
    orm = TinyOrm(lambda ids: seen.append(sqlite_batch.executions()[0].steps["load"].counts.written))

    def write(items, ctx):
        orm.execute("CREATE TABLE IF NOT EXISTS entries (id INTEGER)")
        for number in items:
            orm.create(number)

    step = numbers(4, write, size=2, database=f"sqlite:///{tmp_path}/data", listeners=[orm])

    assert (sqlite_batch.job("job", step).run().status, seen) == ("COMPLETED", [2, 4])
