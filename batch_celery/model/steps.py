"""Steps that do the work themselves: tasklets, chunk steps and deciders."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypedDict, Unpack, overload

from batch_celery.errors import DefinitionError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Param, Reader, Writer, is_ours
from batch_celery.model.limits import check_name
from batch_celery.model.listeners import HOOKS, JOB_HOOKS, check_listeners, check_methods
from batch_celery.model.policies import Retry, Skip, check_count
from batch_celery.model.settings import BROKER, DATABASE, Duration, Handler, seconds
from batch_celery.model.step_keys import step_key
from batch_celery.model.waits import Wait

if TYPE_CHECKING:
    from sqlalchemy import URL


class Repeat(Enum):
    REPEAT = "REPEAT"


REPEAT = Repeat.REPEAT
"""Returned by a tasklet: commit, and call it again."""

KeyAfterWait: TypeAlias = Literal["same", "new"] | None
Throttle: TypeAlias = "Callable[[StepContext], Wait | None] | Wait"
TaskletFunction: TypeAlias = "Callable[[StepContext], str | Repeat | Wait | None]"
DeciderFunction: TypeAlias = "Callable[[StepContext], str]"
DatabaseOption: TypeAlias = "str | URL | Callable[[StepContext], str | URL] | None"


class StepOptions(TypedDict, total=False):
    transferable: bool
    start_limit: int | None
    allow_start_if_complete: bool
    listeners: Sequence[object]
    database: DatabaseOption
    handler: Handler | None
    queue: str | None
    priority: int | None
    time_limit: Duration | None
    soft_time_limit: Duration | None


@dataclass(frozen=True, repr=False, kw_only=True)
class Step:
    """The options that every step has. Steps are values, free of any app, and can be used in many jobs."""

    kind: ClassVar[str]
    """The kind that is stored for its units."""

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...

    transferable: bool | None = None
    start_limit: int | None = None
    allow_start_if_complete: bool = False
    listeners: Sequence[object] = ()
    database: DatabaseOption = None
    handler: Handler | None = None
    queue: str | None = None
    priority: int | None = None
    time_limit: Duration | None = None
    soft_time_limit: Duration | None = None

    def __post_init__(self) -> None:
        check_name(self.name, f"The name of a {type(self).__name__}")
        owner = f"step {self.name!r}"
        step_hooks = [hook for hook in HOOKS if hook not in JOB_HOOKS]
        object.__setattr__(self, "listeners", check_listeners(self.listeners, owner, step_hooks))
        check_count(self.start_limit, f"The start_limit of {owner}")
        check_count(self.priority, f"The priority of {owner}", least=0)
        if self.handler not in (None, BROKER, DATABASE):
            raise DefinitionError(f"The handler of {owner} must be 'broker' or 'database', but is {self.handler!r}.")
        if self.queue is not None:
            check_name(self.queue, f"The queue of {owner}")
        for option in ("time_limit", "soft_time_limit"):
            if (value := getattr(self, option)) is not None:
                object.__setattr__(self, option, seconds(value, f"The {option} of {owner}"))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def unit_keys(self) -> list[str]:
        """The `step_key` of each kind of unit that this step has."""
        return [step_key(self.name, self.kind, None)]

    def _late_options(self) -> dict[str, Any]:
        """Defaults for stored options that are known only once the app is configured, which may be after import."""
        return {}

    def _check_function(self, option: str, function: object, *takes: str) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise DefinitionError(
                f"The {option} of step {self.name!r} must be an ordinary function, but is {function!r}. "
                "Call async code with asyncio.run()."
            )
        self._check_signature(option, function, *takes)

    def _check_signature(self, option: str, function: Callable[..., object], *takes: str) -> None:
        try:
            inspect.signature(function, follow_wrapped=False).bind(*takes)
        except ValueError:
            pass  # Some built-in functions have no signature.
        except TypeError as error:
            raise DefinitionError(
                f"The {option} of step {self.name!r} must take ({', '.join(takes)}), but does not: {error}."
            ) from None

    def _check_action(self, option: str, function: object, *takes: str) -> None:
        self._check_function(option, function, *takes)
        if inspect.isgeneratorfunction(function):
            raise DefinitionError(
                f"The {option} of step {self.name!r} is a generator, so calling it would run nothing. "
                "Use return instead of yield."
            )


@dataclass(frozen=True, repr=False)
class Tasklet(Step):
    """A step that is one function of `ctx`. It may return an exit code, REPEAT or a Wait.

    With `transactional=False` each statement on `ctx.connection` commits by itself, as DDL on MySQL must.
    """

    kind = "tasklet"

    name: str
    fn: TaskletFunction
    transactional: bool = True
    key_after_wait: KeyAfterWait = field(default=None, kw_only=True)
    """Which `ctx.idempotency_key` follows a Wait: "same" to send a request again, or "new" to send the next one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key_after_wait not in (None, "same", "new"):
            raise DefinitionError(
                f"The key_after_wait of step {self.name!r} must be 'same' or 'new', but is {self.key_after_wait!r:.80}."
            )
        self._check_action("function", self.fn, "ctx")


@dataclass(frozen=True, repr=False)
class Decider(Step):
    """A function of `ctx` whose answer picks a transition. It is asked on every visit and leaves no step execution."""

    kind = "decider"

    name: str
    fn: DeciderFunction

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("start_limit", "allow_start_if_complete", "listeners"):
            if getattr(self, option):
                raise DefinitionError(
                    f"Decider {self.name!r} leaves no step execution, so {option}= would do nothing. "
                    "Leave it out, or use a tasklet that returns an exit code."
                )
        self._check_action("function", self.fn, "ctx")


@dataclass(frozen=True, repr=False)
class Chunk(Step):
    """A step that reads, processes and writes items, committing each chunk together with its checkpoint."""

    kind = "chunk"

    name: str
    reader: Reader[Any] | Callable[[StepContext], Reader[Any] | Iterable[Any]]
    writer: Writer[Any] | Callable[[Any, StepContext], object]
    processor: Callable[[Any], Any] | None = None
    size: int | None = None
    skip: Skip | None = None
    retry: Retry | None = None
    resume: Literal["count", "start"] | None = None
    all_or_nothing: bool = False
    """A call of the writer has its outside effects for all of its items or for none. Items may then share a key."""
    throttle: Throttle | None = field(default=None, kw_only=True)
    """A function that is asked before each chunk, until it returns None. Or a `Wait`, as a pause between chunks."""
    total: Late[int | None] = field(default=None, kw_only=True)
    """How many items the reader gives, for progress and the time left."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.reader, Reader):
            if not callable(self.reader):
                raise DefinitionError(
                    f"The reader of step {self.name!r} must be a Reader or a function of ctx, but is a "
                    f"{type(self.reader).__name__}. For an iterable, write reader=lambda ctx: items, resume='count'."
                )
            self._check_function("reader", self.reader, "ctx")
        if isinstance(self.writer, Writer):
            check_methods(self.writer, ("open", "write", "flush", "finish"), f"the writer of step {self.name!r}")
        else:
            self._check_action("writer", self.writer, "items", "ctx")
        if self.processor is not None:
            self._check_action("processor", self.processor, "item")
        check_count(self.size, f"The size of step {self.name!r}")
        for option, kind in (("skip", Skip), ("retry", Retry)):
            if not isinstance(value := getattr(self, option), kind | None):
                raise DefinitionError(
                    f"The {option} of step {self.name!r} must be a {kind.__name__}(...), but is {value!r}."
                )
        if self.resume is not None or inspect.isgeneratorfunction(self.reader):
            self.check_resume()
        if self.throttle is not None:
            self._check_throttle()
        if callable(self.total):
            self._check_action("total", self.total, "ctx")
        elif not isinstance(self.total, Param):
            check_count(self.total, f"The total of step {self.name!r}", least=0)

    def _check_throttle(self) -> None:
        """The reader and the writer are closed for each wait, so both must be able to go on from a checkpoint."""
        if not isinstance(self.throttle, Wait):
            if not callable(self.throttle):
                raise DefinitionError(
                    f"The throttle of step {self.name!r} must be a function of ctx, or Wait(seconds) for a pause "
                    f"between chunks, but is {self.throttle!r:.80}."
                )
            self._check_action("throttle", self.throttle, "ctx")
        if self.resume == "start":
            raise DefinitionError(
                f"Step {self.name!r} has a throttle and resume='start', so its reader would begin again after each "
                "wait, and give the items that were filtered or skipped again. Use SqlReader or QuerySetReader, "
                "which go on where they were, or an iterable with resume='count'."
            )
        if (writer := forgetful(self.writer)) is not None:
            raise DefinitionError(
                f"Step {self.name!r} has a throttle, so its writer is closed for each wait and opened again. But "
                f"{type(writer).__name__} has no checkpoint(), so it could lose what it has written. Add one that "
                "tells open() where to go on. It may return None if the writer keeps nothing between chunks."
            )

    @property
    def is_built_in(self) -> bool:
        """Whether the library's own reader hands its items straight to the library's own writer."""
        return self.processor is None and _is_built_in(self.reader) and self.writes_built_in

    @property
    def changes_items(self) -> bool:
        """Whether user code decides what the writer gets."""
        return self.processor is not None

    @property
    def writes_built_in(self) -> bool:
        return _is_built_in(self.writer)

    def check_resume(self) -> None:
        if self.resume not in ("count", "start"):
            raise DefinitionError(
                f"Step {self.name!r} reads a plain iterable, so it must say how to go on after a failure: "
                "resume='count' if it gives the same items in the same order every time, or resume='start' if it "
                f"gives only what is left to do. It has resume={self.resume!r}."
            )


def forgetful(writer: object) -> Writer[Any] | None:
    """A user's writer, perhaps inside another, that has something to close or to finish but has no checkpoint."""
    if not isinstance(writer, Writer) or writer.sql_only:
        return None
    kind = type(writer)
    if is_ours(kind):
        return next(filter(None, map(forgetful, getattr(writer, "writers", {}).values())), None)
    holds_something = kind.close is not Writer.close or kind.finish is not Writer.finish
    return writer if holds_something and kind.checkpoint is Writer.checkpoint else None


def _is_built_in(part: object) -> bool:
    return isinstance(part, Reader | Writer) and is_ours(type(part)) and not part.calls_user_code


@overload
def tasklet(fn: TaskletFunction, /) -> Tasklet: ...
@overload
def tasklet(
    *,
    name: str | None = None,
    transactional: bool = True,
    key_after_wait: KeyAfterWait = None,
    **options: Unpack[StepOptions],
) -> Callable[[TaskletFunction], Tasklet]: ...
def tasklet(fn: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make a function into a Tasklet of the same name: `@tasklet`, or `@tasklet(transferable=True)`."""
    return _decorate(Tasklet, fn, name, options)


@overload
def decider(fn: DeciderFunction, /) -> Decider: ...
@overload
def decider(*, name: str | None = None, **options: Unpack[StepOptions]) -> Callable[[DeciderFunction], Decider]: ...
def decider(fn: Any = None, /, *, name: str | None = None, **options: Any) -> Any:
    """Make a function into a Decider of the same name."""
    return _decorate(Decider, fn, name, options)


def _decorate(kind: Callable[..., Step], fn: Any, name: str | None, options: dict[str, Any]) -> Any:
    def make(function: Any) -> Step:
        if not callable(function):
            raise DefinitionError(f"Step options are keywords: write name={function!r}.")
        return kind(name or function.__name__, function, **options)

    return make if fn is None else make(fn)
