"""The definition of a `WaitForFile`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from batch_celery.errors import DefinitionError
from batch_celery.model.arrivals import Arrival, AwaitsFiles
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Param
from batch_celery.model.limits import NO_TIME_LIMIT
from batch_celery.model.paths import is_paths
from batch_celery.model.settings import Duration, seconds
from batch_celery.model.steps import Step, Tasklet, TaskletFunction

Places: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, repr=False, match_args=False)
class WaitForFile(Tasklet, AwaitsFiles):
    """Waits, without a slot, until a file is there, has stopped changing, and holds what the job has not yet loaded.

    `path` is a path, a URL, a pattern, or a list of those, each of which must have a file. A later reader of
    `files`, or of that path, gets only what was found. Without a file to load the step fails, unless the flow routes on
    its exit code: NO_FILE, NO_FOLDER, STILL_GROWING, ALREADY_LOADED or LOAD_UNFINISHED.
    """

    name: str
    fn: TaskletFunction = field(init=False, compare=False)
    transactional: bool = field(init=False, default=True)
    path: Late[Places] = ()
    stable_for: Duration = field(default=30.0, kw_only=True)
    timeout: Duration | None = field(default=None, kw_only=True)
    """Counts from the start of the step. With 0, it takes only what is there already."""
    every: Duration = field(default=10.0, kw_only=True)
    """How often it looks."""
    allow_loaded: Late[bool] = field(default=False, kw_only=True)
    """Take content that the job has loaded before, as for a feed that may be the same on two days."""
    storage_options: Late[Mapping[str, object]] | None = field(default=None, kw_only=True)
    within: Places | None = field(default=None, kw_only=True)
    transferable: bool | None = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        Step.__post_init__(self)
        owner = f"step {self.name!r}"
        if callable(self.path):
            self._check_action("path", self.path, "ctx")
        elif not (isinstance(self.path, Param) or (self.path and is_paths(self.path))):
            raise DefinitionError(
                f"The path of {owner} must be a path, a URL, a pattern or a list of those, but is {self.path!r:.80}."
            )
        for option in ("stable_for", "every", *["timeout"] * (self.timeout is not None)):
            value = seconds(getattr(self, option), f"The {option} of {owner}", zero=option != "every")
            if value > NO_TIME_LIMIT:
                raise DefinitionError(f"The {option} of {owner} must be at most a year, but is {value:g} seconds.")
            object.__setattr__(self, option, value)
        object.__setattr__(self, "fn", self._look)

    @property
    def local_files(self) -> Late[Places]:
        """See `Reader.local_files`."""
        return self.path

    def files(self, ctx: StepContext) -> list[str]:
        """The files that the step found. As a function of `ctx`, it can be a later reader's path."""
        from batch_celery.api.arrivals.found import found_files

        return found_files(self, ctx)

    def _arrival(self, ctx: StepContext) -> Arrival | None:
        from batch_celery.api.arrivals.found import arrival

        return arrival(self, ctx)

    def _look(self, ctx: StepContext) -> object:
        # The readers' package is slow to import, and an app may not use it.
        from batch_celery.api.arrivals.looking import Look

        return Look(self, ctx).run()
