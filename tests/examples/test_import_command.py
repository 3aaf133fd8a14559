"""`import_csv` from the command line, on real workers."""

import csv

import pytest
import sqlalchemy as sa

from tests.support.commands import Commands

ROWS = [(number, number * 37 % 9001, f'a "quoted",\nline {number}') for number in range(48_000)]
RUN = ("run", "import_csv", "path=runways.csv", "table=runways", "--json")


@pytest.fixture
def celery(tmp_path, database_url, broker, request):
    with (tmp_path / "runways.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "length_ft", "note"), *ROWS])
    url = request.getfixturevalue("redis_url") if broker == "redis" else "batch://"
    with Commands("workers", tmp_path, BATCH_DATABASE_URL=database_url, CELERY_BROKER_URL=url) as commands:
        yield commands


def loaded(db):
    with db.connect() as connection:
        rows = connection.execute(sa.text("SELECT id, length_ft, note FROM runways"))
        return sorted((int(number), int(length), note) for number, length, note in rows)


@pytest.mark.parametrize("broker", ["none", "redis"])
@pytest.mark.parametrize("database_url", ["sqlite", "postgresql"], indirect=True)
@pytest.mark.slow
def test_a_file_is_loaded_and_the_same_command_is_then_refused(celery, db):
    first, second = celery(*RUN, "--workers", 2), celery(*RUN, "--workers", 2)

    assert first.code == 0, first
    assert first.json["steps"][-1]["partition_statuses"] == {"COMPLETED": 4}
    assert second.code == 4
    assert "--new" in second.err
    assert loaded(db) == ROWS


@pytest.mark.parametrize(
    ("database_url", "broker"), [("sqlite", "none"), ("postgresql", "redis")], indirect=["database_url"]
)
def test_a_load_that_fails_inside_a_partition_goes_on_with_only_what_was_unfinished(celery, db, workers):
    workers.start("workers", env=celery.env, concurrency=2, wait=False)
    with db.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE runways (id INTEGER PRIMARY KEY, length_ft INTEGER, note TEXT)")
        connection.exec_driver_sql("INSERT INTO runways VALUES (47900, 0, 'in the way')")

    failed = celery(*RUN)

    assert failed.code == 1, failed
    assert failed.json["steps"][-1]["partition_statuses"] == {"COMPLETED": 3, "FAILED": 1}
    with db.begin() as connection:
        connection.exec_driver_sql("DELETE FROM runways WHERE id = 47900")
    left = len(ROWS) - len(loaded(db))

    again = celery(*RUN)

    assert again.code == 0, again
    assert again.json["counts"]["read"] == left
    *whole, resumed = celery("show", 2, "--partitions", "--json").json["steps"][-1]["partitions"]
    assert [partition["execution_id"] for partition in (*whole, resumed)] == [1, 1, 1, 2]
    assert 0 < left < resumed["totals"]["written"]
    assert loaded(db) == ROWS
