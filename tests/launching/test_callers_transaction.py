import pytest
import sqlalchemy as sa
from sqlalchemy.orm import Session

from batch_celery import AlreadyComplete, AlreadyRunning, ConfigurationError, NotFound, Tasklet
from tests.flows.scripted import step
from tests.steps.ledger import Base, Entry


@pytest.fixture(params=["connection", "session"])
def caller(request, db):
    Base.metadata.create_all(db)
    with db.connect() if request.param == "connection" else Session(db) as caller:
        yield caller


def test_a_rollback_launches_nothing(batch, caller):
    job = batch.job("job", step("a"))

    execution = job.launch(connection=caller)
    caller.rollback()

    assert batch.executions() == []
    with pytest.raises(NotFound):
        execution.refresh()
    assert job.run().status == "COMPLETED"


def test_the_launch_has_an_id_at_once_and_shows_when_the_caller_commits(batch, caller):
    job = batch.job("job", step("a"))
    assert batch.executions() == []

    caller.execute(sa.insert(Entry).values(id=1))
    execution = job.launch(connection=caller)
    assert batch.executions() == []
    caller.commit()

    assert [(each.id, each.status) for each in batch.executions()] == [(execution.id, "STARTING")]


def test_a_refusal_leaves_the_callers_transaction_usable(batch, caller):
    job = batch.job("job", step("a"))
    job.run({"day": 1})

    caller.execute(sa.insert(Entry).values(id=1))
    with pytest.raises(AlreadyComplete):
        job.launch({"day": 1}, connection=caller)
    job.launch({"day": 2}, connection=caller)
    with pytest.raises(AlreadyRunning):
        job.launch({"day": 2}, connection=caller)
    caller.commit()

    assert caller.scalars(sa.select(Entry.id)).all() == [1]
    assert len(batch.executions()) == 2


def test_a_step_can_launch_a_job_in_its_own_transaction(batch):
    follow_up, failures = batch.job("follow_up", step("a")), [OSError()]

    def launch(ctx):
        follow_up.launch(connection=ctx.connection)
        if failures:
            raise failures.pop()

    job = batch.job("job", Tasklet("launch", launch))

    assert (job.run().error.type, len(batch.executions("follow_up"))) == ("OSError", 0)
    assert (job.run().status, len(batch.executions("follow_up"))) == ("COMPLETED", 1)


def test_a_connection_that_cannot_carry_the_launch_is_refused(batch, db, tmp_path):
    job, elsewhere = batch.job("job", step("a")), sa.create_engine(f"sqlite:///{tmp_path / 'other.sqlite3'}")

    with elsewhere.begin() as connection, pytest.raises(ConfigurationError, match="not on the repository's database"):
        job.launch(connection=connection)
    autocommit = db.execution_options(isolation_level="AUTOCOMMIT")
    with autocommit.connect() as connection, pytest.raises(ConfigurationError, match="autocommit"):
        job.launch(connection=connection)
    with pytest.raises(ConfigurationError, match="Connection or Session"):
        job.launch(connection=db)

    elsewhere.dispose()
    assert batch.executions() == []
