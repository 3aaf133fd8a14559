"""The repository and step databases that come from DATABASES."""

import ssl

import pytest
import sqlalchemy as sa
from django.db import connections
from django.test import override_settings

from batch_celery import Chunk, Tasklet
from batch_celery.django.databases import url_of
from batch_celery.errors import AlreadyComplete, ConfigurationError
from batch_celery.items import SqlReader
from tests.django.project.billing.models import Customer

only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def names(ctx):
    ctx.job_state["names"] = ctx.connection.exec_driver_sql("SELECT name FROM billing_customer").scalars().all()


def names_job(batch, **options):
    return batch.job("names", Tasklet("names", names, **options))


def test_the_repository_is_the_default_database(batch):
    Customer.objects.create(name="Ada")
    assert names_job(batch).run().job_state == {"names": ["Ada"]}
    assert batch.repository.main.engine.dialect.loaded_dbapi.__name__ == connections["default"].Database.__name__


def test_a_setting_wins_and_a_step_may_name_an_alias(database_url, make_batch, add_alias, tmp_path):
    Customer.objects.create(name="Ada")
    add_alias("jobs", f"sqlite:///{tmp_path / 'jobs.sqlite3'}")
    with override_settings(CELERY_BATCH_DATABASE_URL="jobs"):
        batch = make_batch()
        assert names_job(batch, database="default").run().job_state == {"names": ["Ada"]}
    assert batch.repository.main.url.database.endswith("jobs.sqlite3")
    assert make_batch().executions() == []


@only_sqlite
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"TEST": {"MIRROR": "default"}}, "is a replica of 'default'"),
        ({"NAME": ":memory:"}, "in-memory SQLite"),
        ({"ENGINE": "django.db.backends.dummy"}, "ENGINE 'django.db.backends.dummy'"),
        ({"ENGINE": "django.db.backends.mysql", "OPTIONS": {"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}}, "'ssl'"),
        (None, "no alias 'other'. Its aliases are: default"),
    ],
    ids=["replica", "memory", "engine", "object", "unknown"],
)
def test_an_alias_that_cannot_serve_is_refused(database_url, make_batch, add_alias, changes, message):
    if changes:
        add_alias("other", database_url, **changes)
    with pytest.raises(ConfigurationError, match=message):
        make_batch(batch_database_url="other").executions()
    assert message in names_job(make_batch(), database="other").run().error.message


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_options_reach_the_connection(database_url, make_batch, add_alias):
    with connections["default"].cursor() as cursor:
        cursor.execute("CREATE ROLE biller SUPERUSER")
    add_alias("other", database_url, OPTIONS={"options": "-c work_mem=9MB", "assume_role": "biller"})
    with make_batch(batch_database_url="other").repository.read() as connection:
        assert connection.exec_driver_sql("SELECT current_user, current_setting('work_mem')").one() == ("biller", "9MB")


def test_a_socket_and_certificates_go_into_the_query(add_alias):
    options = {"ssl": {"ca": "/certs/ca.pem"}, "connect_timeout": 3, "compress": False}
    add_alias("other", "mysql:///shop", HOST="/nowhere/socket", USER="ada", PASSWORD="p@ss/:", OPTIONS=options)
    url = url_of("other")
    assert (url.username, url.password, url.host, url.database) == ("ada", "p@ss/:", None, "shop")
    assert url.query == {
        "charset": "utf8mb4",
        "connect_timeout": "3",
        "ssl_ca": "/certs/ca.pem",
        "unix_socket": "/nowhere/socket",
    }


@only_sqlite
def test_jobs_in_the_default_file_are_not_left_behind(database_url, make_batch, tmp_path, monkeypatch):
    def job(**conf):
        return make_batch(**conf).job("once", Tasklet("once", lambda ctx: None))

    monkeypatch.chdir(tmp_path)
    file = f"sqlite:///{tmp_path.resolve() / 'batch.sqlite3'}"
    earlier = job(batch_database_url=file)
    earlier.batch.migrate()
    assert make_batch().executions() == []  # A file with no jobs has nothing to lose.
    earlier.run()

    with pytest.raises(ConfigurationError, match=f"CELERY_BATCH_DATABASE_URL = '{file}'"):
        job().launch()
    with pytest.raises(AlreadyComplete):
        job(batch_database_url=file).launch()
    assert job(batch_database_url="default").run().status == "COMPLETED"


@only_sqlite
def test_a_sql_reader_may_name_the_alias_of_a_replica(batch, add_alias, tmp_path):
    replica = sa.create_engine(f"sqlite:///{tmp_path / 'replica.sqlite3'}", poolclass=sa.NullPool)
    people = sa.Table("people", sa.MetaData(), sa.Column("name", sa.String(9), primary_key=True))
    with replica.begin() as connection:
        people.create(connection)
        connection.execute(people.insert().values(name="Ada"))
    add_alias("replica", str(replica.url), TEST={"MIRROR": "default"})

    def save(items, ctx):
        Customer.objects.bulk_create(Customer(**item) for item in items)

    batch.job("copy", Chunk("copy", reader=SqlReader(sa.select(people), database="replica"), writer=save)).run()
    assert [each.name for each in Customer.objects.all()] == ["Ada"]
    assert sa.inspect(replica).get_table_names() == ["people"]
