"""Hooks around jobs, steps, chunks, skips and retries."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from batch_celery.errors import DefinitionError
from batch_celery.model.context import StepContext
from batch_celery.model.results import Outcome, SkippedItem


class Listener:
    """Override the hooks that you need; any object with one of these methods will do.

    A hook that raises fails its step. SQL written through `ctx` commits with the work that the hook belongs to.
    """

    def before_job(self, ctx: StepContext) -> None:
        """Runs before the first step of every execution."""

    def after_job(self, ctx: StepContext, outcome: Outcome) -> None:
        """Runs after the last step, however the job ended. An error here is recorded and changes no status."""

    def before_step(self, ctx: StepContext) -> None:
        """Runs as a step execution starts, and again on a takeover if nothing was committed yet."""

    def after_step(self, ctx: StepContext, outcome: Outcome) -> str | None:
        """Runs as a step execution ends. Return text to replace its exit code."""
        return None

    def before_chunk(self, ctx: StepContext) -> None:
        """Runs before a chunk is read."""

    def after_chunk(self, ctx: StepContext) -> None:
        """Runs after a chunk is written, just before it commits."""

    def on_chunk_error(self, ctx: StepContext, error: BaseException) -> None:
        """Runs after a chunk was rolled back."""

    def on_skip(self, ctx: StepContext, skipped: SkippedItem, item: Any, error: Exception) -> None:
        """Runs once for each skipped item, just before its chunk commits. `item` is None for a skipped read."""

    def on_retry(self, ctx: StepContext, error: Exception, retry: int) -> None:
        """Runs before each repeat. `retry` counts from 1."""


HOOKS = tuple(name for name in vars(Listener) if not name.startswith("_"))
JOB_HOOKS = ("before_job", "after_job")


def hooks(listeners: Sequence[object], name: str) -> list[Callable[..., object]]:
    """The listeners' own implementations of one hook."""
    found = (getattr(listener, name, None) for listener in listeners)
    return [hook for hook in found if hook and getattr(hook, "__func__", None) is not getattr(Listener, name)]


def check_listeners(listeners: object, owner: str, allowed: Sequence[str] = HOOKS) -> tuple[object, ...]:
    if not isinstance(listeners, list | tuple):
        raise DefinitionError(f"The listeners of {owner} must be a list, but are {listeners!r}.")
    for listener in listeners:
        if isinstance(listener, type):
            raise DefinitionError(f"A listener of {owner} is a class. Pass an instance: {listener.__name__}().")
        if not any(hooks([listener], name) for name in allowed):
            raise DefinitionError(f"The listener {listener!r} of {owner} has none of the hooks {', '.join(allowed)}.")
        check_methods(listener, allowed, f"a listener of {owner}")
    return tuple(listeners)


def check_methods(holder: object, names: Sequence[str], what: str) -> None:
    """Refuse methods whose body a plain call would not run."""
    lazy = (inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.isgeneratorfunction)
    for name in names:
        if any(check(getattr(holder, name, None)) for check in lazy):
            raise DefinitionError(
                f"{type(holder).__name__}.{name}, in {what}, is async or a generator, so calling it would run "
                "nothing. Make it an ordinary method, and call async code with asyncio.run()."
            )
