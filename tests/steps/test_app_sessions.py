"""`Batch(app, sessions=...)`: the app's own SQLAlchemy sessions in the step's transaction."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from celery import Celery
from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, scoped_session, sessionmaker

from batch_celery import Batch, Chunk, ConfigurationError, Retry, Skip, Tasklet
from batch_celery.items import SqlReader


class Base(DeclarativeBase):
    pass


class Note(Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    text: Mapped[str] = mapped_column(sa.String(20), unique=True)


@pytest.fixture
def engine(database_url):
    engine = sa.create_engine(database_url)
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def run(database_url):
    def run(sessions, step, url=database_url):
        with Celery("test", broker="batch://", set_as_current=False) as app:
            app.conf.batch_database_url = url
            with contextlib.closing(Batch(app, sessions=[sessions])) as batch:
                execution = batch.job("job", step).run()
                return execution.error.traceback if execution.error else execution.status

    return run


def texts(engine):
    with engine.connect() as connection:
        return sorted(connection.scalars(sa.select(Note.text)))


def numbers(writer, **options):
    return Chunk("step", reader=lambda ctx: range(4), writer=writer, size=2, resume="count", **options)


def test_a_commit_only_flushes_and_the_callers_session_is_left_alone(run, engine):
    session = scoped_session(sessionmaker(engine))
    session.add(Note(text="caller"))

    def write(items, ctx):
        for item in items:
            session.add(Note(text=str(item)))
            session.commit()
        session.add(Note(text=f"after {items[0]}"))
        assert 2 not in items, "second chunk"

    assert "second chunk" in run(session, numbers(write))
    assert texts(engine) == ["0", "1", "after 0"]
    assert [note.text for note in session.new] == ["caller"]


@pytest.mark.parametrize("closes", [False, True])
def test_a_retry_saves_the_same_new_objects_again(run, engine, closes):
    session, flaky = scoped_session(sessionmaker(engine)), [1]

    def write(notes, ctx):
        session.add_all(notes)
        session.commit()
        is_bad = any(note.text == "3" for note in notes)
        if closes:
            session.remove()
        if flaky:
            raise TimeoutError(flaky.pop())
        if is_bad:
            raise ValueError

    policies = {"retry": Retry(TimeoutError), "skip": Skip(ValueError, limit=1)}
    assert run(session, numbers(write, processor=lambda item: Note(text=str(item)), **policies)) == "COMPLETED"
    assert texts(engine) == ["0", "1", "2"]


def test_a_retry_saves_changes_and_deletions_again(run, engine):
    session, flaky = scoped_session(sessionmaker(engine)), [1]
    with engine.begin() as connection:
        connection.execute(sa.insert(Note), [{"text": "change"}, {"text": "delete"}])

    def process(note):
        note.text += "d"
        return note

    def write(notes, ctx):
        session.add(notes[0])
        session.delete(notes[1])
        session.commit()
        if flaky:
            raise TimeoutError(flaky.pop())

    options = {"processor": process, "writer": write, "retry": Retry(TimeoutError), "size": 2}
    step = Chunk("step", reader=SqlReader(sa.select(Note)), **options)
    assert run(session, step) == "COMPLETED"
    assert texts(engine) == ["changed"]


def test_a_skip_undoes_a_change_that_sent_no_sql(run, engine):
    session = scoped_session(sessionmaker(engine))
    with engine.begin() as connection:
        connection.execute(sa.insert(Note), [{"text": name} for name in "abc"])

    def process(note):
        note.text += "!"
        if note.text == "b!":
            raise ValueError

    options = {"processor": process, "writer": print, "skip": Skip(ValueError, limit=1), "resume": "count"}
    assert run(session, Chunk("step", reader=lambda ctx: session.query(Note).all(), **options)) == "COMPLETED"
    assert texts(engine) == ["a!", "b", "c!"]


def test_each_session_rolls_back_only_its_own_work(run, engine):
    make = sessionmaker(engine)

    def work(ctx):
        with make() as reading:
            assert not reading.query(Note).all()
            for text in "aab":
                with make() as writing, contextlib.suppress(IntegrityError):
                    writing.add(Note(text=text))
                    writing.commit()
            with make.begin() as writing:
                writing.add(Note(text="c"))
                with contextlib.suppress(IntegrityError), writing.begin_nested():
                    writing.add(Note(text="a"))
        first, second = make(), make()
        for session, text in ((first, "d"), (second, "e")):
            session.add(Note(text=text))
            session.flush()
        first.commit()
        second.rollback()
        assert ctx.connection.scalar(sa.select(sa.func.count(Note.id))) == 4

    assert run(make, Tasklet("step", work)) == "COMPLETED"
    assert texts(engine) == list("abcd")


def test_a_rollback_that_takes_other_work_with_it_fails_the_step(run, engine):
    make = sessionmaker(engine)

    def work(ctx):
        with make() as session:
            session.execute(sa.insert(Note).values(text="undone"))
            ctx.connection.execute(sa.insert(Note).values(text="meant to stay"))

    assert "also undid" in run(make, Tasklet("step", work))


def test_another_thread_keeps_the_apps_engine(run, engine):
    make = sessionmaker(engine)

    def work(ctx):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: make().get_bind()).result() is engine
        assert make().get_bind() is not engine

    assert run(make, Tasklet("step", work)) == "COMPLETED"


def test_a_write_to_another_database_is_refused_until_the_step_names_it(run, engine, database_url, tmp_path):
    session, elsewhere = scoped_session(sessionmaker(engine)), f"sqlite:///{tmp_path / 'elsewhere.db'}"

    def work(ctx):
        session.add(Note(text=str(session.query(Note).count())))

    assert "database=" in run(session, Tasklet("step", work), elsewhere)
    assert texts(engine) == []
    assert run(session, Tasklet("step", work, database=database_url), elsewhere) == "COMPLETED"
    assert texts(engine) == ["0"]


@pytest.mark.parametrize("enters_context", ["caller", "step"])
def test_flasks_session_joins(run, engine, database_url, enters_context):
    flask, db = Flask("shop"), SQLAlchemy()
    flask.config["SQLALCHEMY_DATABASE_URI"] = database_url
    db.init_app(flask)

    def context(who):
        return flask.app_context() if who == enters_context else contextlib.nullcontext()

    def write(items, ctx):
        with context("step"):
            db.session.add_all(Note(text=str(item)) for item in items)
            db.session.commit()
        assert 2 not in items, "second chunk"

    with context("caller"):
        assert "second chunk" in run(db.session, numbers(write))
    assert texts(engine) == ["0", "1"]
    with flask.app_context():
        db.engine.dispose()


def test_a_plain_session_is_refused():
    with pytest.raises(ConfigurationError, match="sessionmaker"):
        Batch(Celery(set_as_current=False), sessions=[sessionmaker()()])
