"""What a web framework decides for the app that is built on it: its databases, and the caller's transaction."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import sqlalchemy as sa

if TYPE_CHECKING:
    from batch_celery.engine.repository import Repository, RepositoryTransaction
    from batch_celery.model.context import StepContext


class Framework:
    """These defaults are for an app that has none. `batch_celery.django` overrides them."""

    def repository_url(self, given: str | sa.URL | None) -> str | sa.URL | None:
        """The repository's database. `given` is the value of batch_database_url."""
        return given

    def database_url(self, given: str | sa.URL, *, read_only: bool = False) -> str | sa.URL:
        """The database that a `database=` names. That of a reader is `read_only`, so it may be a replica."""
        return given

    def launch(self, repository: Repository, work: Callable[[RepositoryTransaction], int]) -> int | None:
        """Do `work` in the transaction that this thread has open, and return its execution's id. None if none is."""
        return None

    def change(
        self, repository: Repository, execution_id: int | None
    ) -> AbstractContextManager[RepositoryTransaction] | None:
        """Join the transaction that this thread has open on the repository's database, if it has one."""
        return None

    def uncommitted(
        self, repository: Repository, execution_id: int | None
    ) -> AbstractContextManager[sa.Connection] | None:
        """The connection of this thread's open transaction, if that has changed the execution. None stands for any."""
        return None

    def before_use(self) -> None:
        """Raise if the repository may no longer be used."""

    def between_transactions(self) -> AbstractContextManager[None]:
        """End the transactions that the app's base Task has open, and begin them again after the block."""
        return nullcontext()

    def watching_calls(self, ctx: StepContext) -> AbstractContextManager[None]:
        """Around a `ForEach`: notice what its calls change on the framework's objects."""
        return nullcontext()

    def close_connections(self) -> None:
        """Close what user code has opened in this thread, as the framework does after a task."""

    def before_run(self) -> None:
        """Raise if `job.run` cannot work in this thread now."""
