"""A CSV file merged into PostgreSQL, and loaded into MariaDB."""

from contextlib import closing, contextmanager

import psycopg
import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Chunk, Status
from batch_celery.items import CsvReader, TableWriter
from benchmarks.app import ROW
from benchmarks.data import TABLE, cents, check_table, empty_table, expect, write_file
from benchmarks.races import race, show, timed
from benchmarks.rig import libpq_url, psql
from tests.support.servers import MariaDB

ROWS = 300_000

EVERY_OTHER_ROW = f"INSERT INTO payments SELECT n, 'old', 0, '1999-01-01', 'old' FROM generate_series(2, {ROWS}, 2) n"
MERGE = """INSERT INTO payments SELECT * FROM staged ON CONFLICT (id) DO UPDATE
    SET account = excluded.account, amount = excluded.amount, day = excluded.day, memo = excluded.memo"""
LOAD_DATA = """LOAD DATA LOCAL INFILE '{}' INTO TABLE payments CHARACTER SET utf8mb4
    FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '"' IGNORE 1 LINES"""
TOTALS = "SELECT count(*), sum(amount) * 100, count(DISTINCT day), sum(memo LIKE 'invoice%%, batch%%') FROM payments"
# The tests' server turns these off or down.
STOCK_MARIADB = {
    "debug_no_sync": 0,
    "innodb_flush_method": "O_DIRECT",
    "innodb_flush_log_at_trx_commit": 1,
    "innodb_doublewrite": 1,
    "innodb_file_per_table": 1,
    "innodb_log_file_size": "96M",
}


def upsert(rig, rounds):
    """300,000 rows into a PostgreSQL table that has half of their keys."""
    path = write_file(rig.folder / "upsert.csv", ROWS)
    url = rig.postgres.create_database()
    script = ["CREATE TEMPORARY TABLE staged (LIKE payments)", f"\\copy staged FROM '{path}' CSV HEADER", MERGE]
    with loading(url, path, upsert=True) as ours, psycopg.connect(libpq_url(url), autocommit=True) as db:

        def checked(load):
            empty_table(db)
            for statement in (EVERY_OTHER_ROW, "VACUUM ANALYZE payments", "CHECKPOINT"):
                db.execute(statement)
            seconds = timed(load)
            check_table(db, ROWS)
            return seconds

        times = race(rounds, psql=lambda: checked(lambda: psql(url, *script)), ours=lambda: checked(ours))
    rig.postgres.drop_database(url)
    show(times, "psql \\copy and INSERT ON CONFLICT", "psql")
    show(times, "Ours, upsert=True", "ours", "psql", 1.5)


def mariadb(rig, rounds):
    """300,000 rows into MariaDB."""
    path = write_file(rig.folder / "mariadb.csv", ROWS)
    totals = (ROWS, sum(map(cents, range(1, ROWS + 1))), 1500, ROWS)
    with MariaDB(**STOCK_MARIADB) as server:
        url = server.start().create_database()
        peer = sa.create_engine(f"{url}&local_infile=1", isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with loading(url, path) as ours, peer.connect() as db:

            def checked(load):
                db.exec_driver_sql(TABLE)
                seconds = timed(load)
                expect(tuple(db.exec_driver_sql(TOTALS).one()), totals)
                db.exec_driver_sql("DROP TABLE payments")
                return seconds

            times = race(
                rounds,
                load_data=lambda: checked(lambda: db.exec_driver_sql(LOAD_DATA.format(path))),
                ours=lambda: checked(ours),
            )
    show(times, "LOAD DATA LOCAL", "load_data")
    show(times, "Ours", "ours", "load_data", 4.0)


@contextmanager
def loading(url, path, **options):
    """A function that loads the file in this process."""
    app = Celery("bench", broker="batch://", set_as_current=False)
    app.conf.batch_database_url = url
    with closing(Batch(app)) as batch:
        batch.migrate()
        job = batch.job("load", Chunk("load", reader=CsvReader(path, ROW), writer=TableWriter("payments", **options)))
        yield lambda: expect(job.run(new=True).status, Status.COMPLETED)
