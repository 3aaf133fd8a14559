"""What a step does to its connection works for that step, and reaches no other step and none of our SQL."""

import itertools
import threading
import uuid

import pytest
import sqlalchemy as sa

from batch_celery import REPEAT, Chunk, Partitioned, RepositoryUnavailable, Status, Tasklet
from batch_celery.items import SqlReader, TableWriter
from tests.conftest import open_batch
from tests.support.servers import PgBouncer

only = lambda *kinds: pytest.mark.parametrize("place", kinds, indirect=True)  # noqa: E731
POSTGRESQL = ("postgresql", "pgbouncer")


class Place:
    def __init__(self, batch, url):
        self.batch, self.url = batch, url
        self.db = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)

    def sql(self, *statements):
        with self.db.connect() as connection:
            results = [connection.exec_driver_sql(statement) for statement in statements]
            return results[-1].scalars().all() if results[-1].returns_rows else None

    def run(self, step):
        return self.batch.job(f"job{len(self.batch.jobs)}", step).run()

    def completes(self, step):
        execution = self.run(step)
        assert execution.status is Status.COMPLETED, execution.error.traceback
        return execution.steps[step.name].state

    def answers(self, query, *, first=(), way="connection", **options):
        """What `query` gives in each of three commits of a step that runs the statements `first` in the first one."""

        def work(ctx):
            seen = ctx.state.setdefault("seen", [])
            for statement in () if seen else first:
                WAYS[way](ctx, statement)
            seen.append(str(through_read_connection(ctx, query) if len(seen) == 1 else through_connection(ctx, query)))
            return REPEAT if len(seen) < 3 else None

        return self.completes(Tasklet("work", work, **options))["seen"]


@pytest.fixture(params=["sqlite", *POSTGRESQL, "mysql"])
def place(request):
    fixture = {"sqlite": "sqlite_url", "mysql": "mysql_url"}.get(request.param, "postgres_url")
    url = direct = request.getfixturevalue(fixture)
    if request.param == "pgbouncer":
        url = request.getfixturevalue("pgbouncer").url_for(direct)
    with open_batch(url) as batch:
        yield Place(batch, direct)


def value_of(result):
    return result.scalar() if result.returns_rows else None


def through_connection(ctx, statement):
    return value_of(ctx.connection.exec_driver_sql(statement))


def through_read_connection(ctx, statement):
    with ctx.read_connection() as connection:
        return value_of(connection.exec_driver_sql(statement))


WAYS = {
    "connection": through_connection,
    "session": lambda ctx, statement: ctx.session.execute(sa.text(statement.replace(":", r"\:"))),
    "read_connection": through_read_connection,
    "driver": lambda ctx, statement: ctx.connection.connection.cursor().execute(statement),
}


@pytest.mark.parametrize("transactional", [True, False])
def test_a_temporary_table_lasts_for_its_step(place, transactional):
    staging = ["CREATE TEMPORARY TABLE stage (n INTEGER)", "INSERT INTO stage VALUES (7)"]

    for way in WAYS:
        assert place.answers("SELECT n FROM stage", first=staging, way=way, transactional=transactional) == ["7"] * 3


def test_a_temporary_table_in_another_database_lasts_for_its_step(sqlite_batch, server_url):
    place = Place(sqlite_batch, server_url)
    staging = ["CREATE TEMPORARY TABLE stage (n INTEGER)", "INSERT INTO stage VALUES (7)"]

    for _ in range(2):
        assert place.answers("SELECT n FROM stage", first=staging, database=server_url) == ["7"] * 3


def check_changes(place, changes):
    for statement, query, changed in changes:
        usual = place.answers(query)
        assert changed not in usual, statement
        assert place.answers(query, first=[statement]) == [changed] * 3, statement
        assert place.answers(query) == usual, statement


@only(*POSTGRESQL)
def test_settings_of_postgresql_last_for_their_step(place):
    role = f"role_{uuid.uuid4().hex}"
    place.sql(
        f"CREATE ROLE {role}",
        "CREATE FUNCTION enter() RETURNS text LANGUAGE sql AS $$ SELECT set_config('app.tenant', 'acme', false) $$",
    )
    tenant = "SELECT coalesce(current_setting('app.tenant', true), '')"
    locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 42"

    check_changes(
        place,
        [
            ("/* tenant */ set search_path = acme", "SHOW search_path", "acme"),
            ("SELECT set_config('search_path', 'acme', false)", "SHOW search_path", "acme"),
            ("SELECT ';'; SET search_path = acme", "SHOW search_path", "acme"),
            ("DO $$ BEGIN SET search_path = acme; END $$", "SHOW search_path", "acme"),
            ("SELECT enter()", tenant, "acme"),
            (f"SET ROLE {role}", "SELECT current_user", role),
            (f"SET SESSION AUTHORIZATION {role}", "SELECT session_user", role),
            ("SET default_transaction_read_only = on", "SHOW default_transaction_read_only", "on"),
            ("SET DateStyle = German", "SHOW DateStyle", "German, DMY"),
            ("SELECT pg_advisory_lock(42)", locks, "1"),
            ("PREPARE mine AS SELECT 1", "SELECT count(*) FROM pg_prepared_statements WHERE from_sql", "1"),
        ],
    )


@only("mysql")
def test_settings_of_mariadb_last_for_their_step(place):
    place.sql("CREATE FUNCTION enter() RETURNS INTEGER RETURN @tenant := 5")

    check_changes(
        place,
        [
            ("USE mysql", "SELECT DATABASE()", "mysql"),
            ("SET @tenant = 5", "SELECT @tenant", "5"),
            ("SELECT 5 INTO @tenant", "SELECT @tenant", "5"),
            ("SELECT enter()", "SELECT @tenant", "5"),
            ("/*!40101 SET sql_mode = 'ORACLE' */", "SELECT @@sql_mode LIKE '%%ORACLE%%'", "1"),
            ("SET sql_select_limit = 0", "SELECT @@sql_select_limit LIMIT 1", "0"),
            ("SET SESSION TRANSACTION READ ONLY", "SELECT @@tx_read_only", "1"),
            ("SET timestamp = 1000000000", "SELECT YEAR(NOW())", "2001"),
            ("SELECT GET_LOCK('mine', 0)", "SELECT IS_FREE_LOCK('mine')", "0"),
        ],
    )
    assert place.sql("SELECT count(*) FROM batch_unit WHERE ended_at < started_at") == [0]


@only("sqlite")
def test_settings_of_sqlite_last_for_their_step(place):
    check_changes(
        place,
        [
            ("PRAGMA query_only = ON", "PRAGMA query_only", "1"),
            ("PRAGMA case_sensitive_like = ON", "SELECT 'a' LIKE 'A'", "0"),
            ("ATTACH ':memory:' AS other", "SELECT count(*) FROM pragma_database_list WHERE name = 'other'", "1"),
        ],
    )


@only(*POSTGRESQL)
@pytest.mark.parametrize("statement", ["SET LOCAL search_path = acme", "SET TRANSACTION READ ONLY"])
def test_a_setting_for_the_transaction_does_not_reach_its_checkpoint(place, statement):
    assert place.answers("SELECT 1", first=[statement]) == ["1"] * 3


@only(*POSTGRESQL)
def test_a_deferred_trigger_sees_the_steps_settings(place):
    place.sql(
        "CREATE SCHEMA acme; CREATE TABLE acme.audit (n int); CREATE TABLE acme.payments (n int)",
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN INSERT INTO audit VALUES (NEW.n); RETURN NULL; END $$",
        "CREATE CONSTRAINT TRIGGER noted AFTER INSERT ON acme.payments INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION note()",
    )

    place.answers("SELECT 1", first=["SET LOCAL search_path = acme", "INSERT INTO payments VALUES (3)"])

    assert place.sql("SELECT n FROM acme.audit") == [3]


@only(*POSTGRESQL)
def test_statements_that_refuse_a_transaction_run_under_the_steps_settings(place):
    place.sql(
        "CREATE SCHEMA acme; CREATE TABLE acme.t (n int)",
        "CREATE PROCEDURE acme.fill() LANGUAGE plpgsql AS $$ BEGIN INSERT INTO t VALUES (1); COMMIT; END $$",
    )
    statements = ["SET search_path = acme", "CREATE INDEX CONCURRENTLY i ON t (n)", "CALL fill()", "VACUUM t"]

    if place.db.driver == "psycopg2" and place.batch.settings.database_url != place.url:
        step = Tasklet("work", lambda ctx: [through_connection(ctx, each) for each in statements], transactional=False)
        assert "bypasses the pooler" in place.run(step).error.message
        return
    assert place.answers("SELECT count(*) FROM t", first=statements, transactional=False) == ["1"] * 3


def test_a_step_that_fails_leaves_nothing_to_the_poolers_other_clients(postgres, postgres_url):
    def work(ctx):
        through_connection(ctx, "SET search_path = acme")
        through_connection(ctx, "VACUUM no_such_table" if ctx.params["vacuum"] else "SELECT 1 / 0")

    with PgBouncer(postgres, default_pool_size=2) as pool, open_batch(url := pool.url_for(postgres_url)) as batch:
        job = batch.job("job", Tasklet("work", work, transactional=False))
        for vacuum, error in ((False, "division by zero"), (True, "no_such_table")):
            assert error in job.run({"vacuum": vacuum}).error.message
            assert {Place(batch, url).sql("SHOW search_path")[0] for _ in range(4)} == {'"$user", public'}


def test_the_settings_of_before_step_hold_for_a_later_owner(place):
    setting, query = {
        "sqlite": ("PRAGMA cache_size = 1234", "PRAGMA cache_size"),
        "mysql": ("SET @tenant = :tenant", "SELECT @tenant"),
        "postgresql": ("SELECT set_config('app.tenant', :tenant, false)", "SHOW app.tenant"),
    }[place.db.name]
    place.sql("CREATE TABLE starts (n INTEGER)")

    class Entering:
        def before_step(self, ctx):
            ctx.connection.execute(sa.text(setting), {"tenant": "1234"})
            through_connection(ctx, "INSERT INTO starts VALUES (1)")

    def work(ctx):
        if ctx.attempt == 1 and ctx.state:
            raise RepositoryUnavailable("The connection was lost.")
        ctx.state[str(ctx.attempt)] = str(through_connection(ctx, query))
        return REPEAT if ctx.attempt == 1 else None

    state = place.completes(Tasklet("work", work, transferable=True, listeners=[Entering()]))

    assert (state, place.sql("SELECT n FROM starts")) == ({"1": "1234", "2": "1234"}, [1])


@only(*POSTGRESQL, "mysql")
def test_a_later_owner_gets_the_values_that_before_step_computed(place):
    insert = "INSERT INTO loads VALUES (1)"
    function, setting, query = {
        "mysql": (f"BEGIN {insert}; RETURN (SELECT count(*) FROM loads); END", "SET @load = begun()", "SELECT @load"),
        "postgresql": (
            f"LANGUAGE sql AS $$ {insert}; SELECT count(*) FROM loads $$",
            "SELECT set_config('app.load_id', begun()::text, false)",
            "SHOW app.load_id",
        ),
    }[place.db.name]
    place.sql("CREATE TABLE loads (n INTEGER)", f"CREATE FUNCTION begun() RETURNS BIGINT {function}")

    class Entering:
        def before_step(self, ctx):
            through_connection(ctx, setting)
            with pytest.raises(sa.exc.DBAPIError), ctx.connection.begin_nested():
                through_connection(ctx, "SET only_in_a_later_version = 1")

    def work(ctx):
        if ctx.attempt == 1 and ctx.state:
            raise RepositoryUnavailable("The connection was lost.")
        ctx.state[str(ctx.attempt)] = str(through_connection(ctx, query))
        return REPEAT if ctx.attempt == 1 else None

    state = place.completes(Tasklet("work", work, transferable=True, listeners=[Entering()]))

    assert (state, place.sql("SELECT n FROM loads")) == ({"1": "1", "2": "1"}, [1])
    assert "load" not in str(place.sql("SELECT checkpoint FROM batch_unit"))


def test_a_translated_schema_does_not_reach_the_checkpoint(place):
    def work(ctx):
        ctx.connection.execution_options(schema_translate_map={None: "acme"})

    place.completes(Tasklet("work", work))


@only(*POSTGRESQL)
def test_a_launch_in_the_steps_transaction_ignores_its_settings(place):
    child = place.batch.job("child", Tasklet("nothing", lambda ctx: None))

    def work(ctx):
        through_connection(ctx, "SET search_path = acme")
        child.launch(connection=ctx.connection)
        ctx.state["path"] = through_connection(ctx, "SHOW search_path")

    assert place.completes(Tasklet("work", work)) == {"path": "acme"}
    assert len(place.batch.executions("child")) == 1


@only("postgresql", "mysql")
def test_ordinary_steps_keep_their_connection(place):
    place.sql("CREATE TABLE source (n INTEGER PRIMARY KEY)", "CREATE TABLE copies (n INTEGER, note VARCHAR(30))")
    place.sql("INSERT INTO source VALUES (1), (2), (3)")
    source = sa.Table("source", sa.MetaData(), autoload_with=place.db)
    harmless = ["UPDATE copies SET note = lower('; SET x, into temp t')", "CREATE TABLE temperatures (temp INTEGER)"]

    closed = []
    sa.event.listen(place.batch.repository.main.engine, "close", lambda *_: closed.append(1))

    place.completes(Chunk("copy", reader=SqlReader(sa.select(source)), writer=TableWriter("copies"), size=1))
    place.answers("SELECT count(*) FROM copies", first=harmless, transactional=False)

    assert closed == []


@pytest.mark.parametrize("first", [None, "CREATE TEMPORARY TABLE stage (n INTEGER)"])
@pytest.mark.parametrize("way", ["read_connection", "connection"])
@only("sqlite", "mysql")
def test_a_streamed_read_goes_on_while_the_step_writes(place, way, first):
    place.sql("CREATE TABLE source (n INTEGER)", "CREATE TABLE copies (n INTEGER)")
    place.sql("INSERT INTO source VALUES " + ", ".join(f"({n})" for n in range(2500)))

    def rows(ctx):
        if first:
            WAYS[way](ctx, first)
        if way == "connection":
            through_connection(ctx, "SELECT 1")
        with ctx.read_connection() as connection:
            query = sa.text("SELECT n FROM source").execution_options(yield_per=10)
            for number, row in enumerate(connection.execute(query).mappings()):
                if number == 1500:
                    place.sql("DELETE FROM source WHERE n < 0", "INSERT INTO copies VALUES (-1)")
                yield dict(row)

    place.completes(Chunk("copy", reader=rows, resume="count", writer=TableWriter("copies"), size=1000))

    assert place.sql("SELECT n FROM copies ORDER BY n") == list(range(-1, 2500))


@only("postgresql")
def test_a_read_with_an_isolation_level_keeps_its_snapshot_across_commits(place):
    place.sql("CREATE TABLE numbers AS SELECT generate_series(1, 30) AS n")

    def rows(ctx):
        with ctx.read_connection() as connection:
            connection.execution_options(isolation_level="REPEATABLE READ", yield_per=5)
            yield from map(dict, connection.execute(sa.text("SELECT n FROM numbers")).mappings())
            ctx.state["count"] = connection.scalar(sa.text("SELECT count(*) FROM numbers"))

    state = place.completes(Chunk("copy", reader=rows, resume="count", writer=TableWriter("numbers"), size=7))

    assert (state, place.sql("SELECT count(*) FROM numbers")) == ({"count": 30}, [60])


@only("postgresql", "mysql")
def test_a_step_needs_one_connection(place):
    place.sql("CREATE TABLE source (n INTEGER PRIMARY KEY)", "CREATE TABLE copies (n INTEGER)")
    place.sql("INSERT INTO source VALUES (1), (2), (3), (4), (5), (6)")
    source = sa.Table("source", sa.MetaData(), autoload_with=place.db)
    thread, changes = threading.get_ident(), []

    def count(change):
        return lambda *_: threading.get_ident() == thread and changes.append(change)

    class Asking:
        def after_chunk(self, ctx):
            ctx.check_owner()
            assert (ctx.stopping, dict(ctx.job_state), ctx.nodes, "other" in ctx.steps) == (False, {}, [], False)

    sa.event.listen(place.batch.repository.main.engine, "checkout", count(1))
    sa.event.listen(place.batch.repository.main.engine, "checkin", count(-1))
    sa.event.listen(place.batch.repository.main.engine, "detach", count(-1))  # The session that shows job.run is alive.
    reader = SqlReader(sa.select(source), page_size=1)
    copy = Chunk("copy", reader=reader, writer=TableWriter("copies"), size=1, listeners=[Asking()])
    place.completes(Partitioned(copy, grid_size=3))

    assert max(itertools.accumulate(changes)) == 1
    assert place.sql("SELECT n FROM copies ORDER BY n") == [1, 2, 3, 4, 5, 6]
