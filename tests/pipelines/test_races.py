"""Two transactions at the worst moment, on the databases that let them overlap."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from batch_celery.pipelines import External, Member
from tests.pipelines.test_external import advance, ring
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)


@contextmanager
def held_after(night, fragment, work):
    """Run `work` in a thread, and hold it after its first statement that has `fragment`. Gives the way to let it go."""
    reached, release, threads = threading.Event(), threading.Event(), []

    def hold(connection, cursor, statement, *_):
        if threading.get_ident() in threads and fragment in statement and not reached.is_set():
            reached.set()
            release.wait(60)

    def start():
        threads.append(threading.get_ident())
        work()

    sa.event.listen(night.batch.repository.main.engine, "after_cursor_execute", hold)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(start)
        try:
            assert reached.wait(60)
            yield release.set
        finally:
            release.set()
        done.result()


def is_waiting_for_a_lock(db):
    query = {
        "postgresql": "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
        "mysql": "SELECT variable_value + 0 FROM information_schema.global_status"
        " WHERE variable_name = 'INNODB_ROW_LOCK_CURRENT_WAITS'",
    }
    with db.connect() as connection:
        return connection.scalar(sa.text(query[db.dialect.name]))


@pytest.mark.parametrize("role", ["external", "member"])
def test_a_job_that_found_no_watchers_and_has_yet_to_commit_is_not_missed(any_night, db, role):
    night = any_night
    a, b = night.jobs("AB")
    members = [Member(b, after=External(a))] if role == "external" else [a, Member(b, after=a)]
    alone = a.launch()
    with held_after(night, "FROM batch_watch", lambda: night.work(alone.id)) as release, ThreadPoolExecutor(1) as pool:
        run = night.pipeline("P", *members).launch()
        settling = pool.submit(night.settle)
        wait_until(lambda: settling.done() or is_waiting_for_a_lock(db))
        release()
        settling.result()
    assert night.running(run) == {"B"}


def test_a_job_ends_without_waiting_for_an_evaluation_and_that_one_loses_no_news(any_night):
    night = any_night
    a, b, c = night.jobs("ABC")
    run = night.start(a, b, Member(c, after=[a, b]))
    first, second = (run.member(name).execution_id for name in "AB")
    night.work(first)
    with held_after(night, "DELETE FROM batch_notice", night.settle):
        night.work(second)
        assert night.batch.execution(second).status == "COMPLETED"
    assert night.running(run) == {"C"}


def test_a_restart_by_hand_at_the_moment_that_the_pipeline_fails_is_not_lost(any_night):
    night = any_night
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    night.work(run.member("A").execution_id, "FAILURE")
    with held_after(night, "DELETE FROM batch_notice", night.settle):
        a.launch()
    latest = night.latest(run)
    night.end(latest, "A")
    assert (run.status, night.running(latest)) == ("FAILED", {"B"})


@pytest.mark.parametrize("held", [0, 1])
def test_two_runs_that_begin_to_wait_for_each_other_at_the_same_moment_go_on(any_night, db, held):
    night = any_night
    runs = [pipeline.launch() for pipeline in ring(night, 2, unresolved="ignore")]
    with (
        held_after(night, "SELECT DISTINCT batch_watch.name", lambda: advance(night, runs[held])) as release,
        ThreadPoolExecutor(1) as pool,
    ):
        other = pool.submit(advance, night, runs[1 - held])
        wait_until(lambda: other.done() or is_waiting_for_a_lock(db))
        release()
        other.result()
    assert [night.running(run) for run in runs] == [{"J0"}, set()]
