"""Migrating a database that others use too."""

import pytest
import sqlalchemy as sa

from batch_celery import InvalidAction, Tasklet
from batch_celery.cluster import nodes
from batch_celery.repository import migrate, schema
from batch_celery.repository.columns import now


def test_migrating_is_refused_until_the_old_workers_have_stopped(batch):
    repository = batch.repository
    columns = {"pid": 1, "is_worker": True, "status": "ACTIVE", "slots": 1, "busy": 0, "takes_default": True}
    nodes.register(repository, "old", name="old@host", queues=[], jobs={}, **columns)
    assert batch.migrate() == migrate.REVISION
    for database in {repository.main, repository.live}:
        with database.connect() as connection:
            connection.execute(sa.text("UPDATE batch_version SET version_num = '0001'"))

    with pytest.raises(InvalidAction, match=r"running on old@host\. Stop every worker"):
        batch.migrate()

    with repository.connect_live() as connection:
        connection.execute(schema.nodes.update().values(heartbeat_at=now(-3600)))
    assert batch.migrate() == "0001"


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_broken_view_of_the_users_does_not_stop_a_first_use(batch, db):
    with db.begin() as connection:
        connection.exec_driver_sql("CREATE VIEW broken AS SELECT * FROM missing")

    assert batch.job("nightly", Tasklet("load", lambda ctx: None)).run().status == "COMPLETED"
    with batch.repository.read() as connection:
        assert connection.exec_driver_sql("PRAGMA writable_schema").scalar_one() == 0
