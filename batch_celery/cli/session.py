"""What every command starts from: the user's app, loaded as a worker loads it, and errors turned into exit codes."""

import functools
import shlex
import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout, suppress
from enum import IntEnum
from typing import Any, TypeVar

import click
from celery import Celery
from sqlalchemy.exc import DBAPIError

from batch_celery import errors
from batch_celery.api.batch import BaseBatch
from batch_celery.cli import ARGUMENTS
from batch_celery.cli.output import Output
from batch_celery.engine import definitions, history
from batch_celery.model.caching import cached_property
from batch_celery.model.graph import Graph
from batch_celery.model.results import describe, message_of
from batch_celery.queries import availability

T = TypeVar("T")


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    STOPPED = 3
    REFUSED = 4
    INTERRUPTED = 130


_USAGE = (errors.NotFound, errors.InvalidParameters, errors.ConfigurationError, errors.DefinitionError)
_REFUSED = (errors.LaunchRefused, errors.InvalidAction)

execution_argument = click.argument("execution_id", metavar="ID", type=int)


def _give_reason(ctx: click.Context, option: click.Parameter, reason: str | None) -> None:
    ctx.with_resource(history.acting(reason=reason))


reason_option = click.option(
    "--reason", callback=_give_reason, expose_value=False, metavar="TEXT", help="Why. The history records it."
)


def _app_name(root: click.Context) -> str | None:
    """What the user gave after -A."""
    name = root.params.get("app")
    if isinstance(name, Celery):  # Older versions of Celery keep only the app that they have loaded.
        with suppress(click.UsageError):
            name = root.command.make_parser(root).parse_args(sys.argv[1:])[0].get("app")
    return name if isinstance(name, str) else None


class Session:
    def __init__(self, ctx: click.Context, *, as_json: bool) -> None:
        self.app: Celery = ctx.obj.app
        self.out = Output(as_json=as_json, no_color=ctx.obj.no_color)
        self._ctx = ctx
        self.app_option = ["-A", name] if (name := _app_name(ctx.find_root())) else []
        self.worker_option = ["--workers", str(slots)] if (slots := ctx.params.get("workers")) else []

    @cached_property
    def batch(self) -> BaseBatch:
        try:
            self.app.loader.import_default_modules()
        except ImportError as error:
            raise errors.ConfigurationError(
                f"A module of the app cannot be imported: {error}. Check its include and imports settings."
            ) from error
        return self._ctx.with_resource(closing(BaseBatch.of(self.app)))

    @property
    def preload_options(self) -> list[str]:
        """The app's own options, which stand between `batch` and the command's name."""
        ctx = self._ctx
        while ctx.parent is not None and ctx.parent.parent is not None:
            ctx = ctx.parent
        words: list[str] = ctx.meta[ARGUMENTS]
        return words[: words.index(str(ctx.invoked_subcommand))]

    def celery(self, *words: object) -> str:
        """A command for the user to type."""
        return shlex.join(["celery", *self.app_option, *map(str, words)])

    def read(self, read: Callable[[], T]) -> T:
        """Run a report's query. If the tables are locked, it raises an error that says so rather than wait."""
        return availability.unless_locked(self.batch.repository.main, read)

    def graph(self, job_name: str) -> Graph:
        """A job's graph as this process defines it, or else as a worker last registered it."""
        if job_name in self.batch.jobs:
            return self.batch.jobs[job_name].graph
        if (graph := definitions.registered(self.batch.repository, job_name)) is None:
            raise self.batch.no_such_job(job_name)
        return graph

    def check_history_of(self, job_name: str | None) -> None:
        """Refuse an unknown job name. A job that was removed from the code is still known by its executions."""
        if job_name is not None and not self.batch.executions(job_name, limit=1):
            self.graph(job_name)


def command(name: str) -> Callable[[Callable[..., Exit | None]], click.Command]:
    """Make a command, with `--json`, of a function that takes a `Session` and may return an exit code."""

    def decorate(function: Callable[..., Exit | None]) -> click.Command:
        @functools.wraps(function)
        def callback(as_json: bool, **options: Any) -> None:
            ctx = click.get_current_context()
            session = Session(ctx, as_json=as_json)
            # The user's modules and validators may print.
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                code = _guarded(session, functools.partial(function, session, **options))
            ctx.exit(int(code or Exit.OK))

        made = click.command(name)(callback)
        made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Write one JSON document."))
        return made

    return decorate


def _guarded(session: Session, work: Callable[[], Exit | None]) -> Exit | None:
    try:
        return work()
    except errors.BatchError as error:
        facts = {"execution_id": known} if (known := getattr(error, "execution_id", None)) else {}
        session.out.error(type(error).__name__, message_of(error), **facts)
        return Exit.USAGE if isinstance(error, _USAGE) else Exit.REFUSED if isinstance(error, _REFUSED) else Exit.FAILED
    except DBAPIError as error:
        session.out.error("DatabaseError", f"The database refused a statement. {describe(error.orig or error)}")
        return Exit.FAILED
    except KeyboardInterrupt:
        session.out.error("Interrupted", f"Interrupted. To see what is running: {session.celery('batch', 'list')}")
        return Exit.INTERRUPTED
