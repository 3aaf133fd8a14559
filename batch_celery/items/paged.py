"""Reads a source that comes in pages, such as an HTTP API."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from batch_celery.errors import InputError
from batch_celery.items.reading import BulkReader, find_delivered
from batch_celery.model.items import Origin

if TYPE_CHECKING:
    from batch_celery.runtime.context import StepContext

T = TypeVar("T")


class PagedReader(BulkReader[T]):
    """Calls `fetch(cursor, ctx)`, which returns a page's items and the next cursor, or None after the last page.

    The first cursor is `start`. A cursor is any JSON value, and must give the same page when it is asked again.
    """

    calls_user_code = True

    def __init__(self, fetch: Callable[[Any, StepContext], tuple[Iterable[T], Any]], *, start: Any = None) -> None:
        self.fetch = fetch
        self.start = start

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        self._ctx = ctx
        saved = checkpoint or {"cursor": self.start, "offset": 0, "done": False}
        self._cursor, self._offset, self._done = saved["cursor"], saved["offset"], saved["done"]
        self._page: list[T] | None = None
        self._next: Any = None
        self._delivered: list[tuple[Any, int, int]] = []

    def read_into(self, items: list[T], limit: int) -> None:
        while limit and not self._done:
            if self._page is None:
                self._page, self._next = self._fetch()
            taken = self._page[self._offset : self._offset + limit]
            items += taken
            limit -= len(taken)
            self._delivered.append((self._cursor, self._offset, len(taken)))
            self._offset += len(taken)
            if self._offset == len(self._page):
                self._cursor, self._offset, self._page, self._done = self._next, 0, None, self._next is None

    def checkpoint(self) -> dict[str, Any]:
        self._delivered = []
        return {"cursor": self._cursor, "offset": self._offset, "done": self._done}

    def locate(self, index: int) -> Origin:
        cursor, place = find_delivered(self._delivered, index)
        return Origin("the first page" if cursor is None else f"page {cursor}", place + 1)

    def _fetch(self) -> tuple[list[T], Any]:
        """Changes nothing, so that it can be retried, even if `fetch` changes the cursor that it is given."""
        result: Any = self.fetch(copy.deepcopy(self._cursor), self._ctx)
        if not isinstance(result, tuple) or len(result) != 2 or isinstance(result[0], dict | str | bytes):
            raise InputError(f"PagedReader's fetch must return (list of items, next cursor), not {result!r:.80}.")
        # Many APIs mark the last page with an empty or false cursor, which would fetch the first page again.
        page, following = list(result[0]), None if result[1] == "" or result[1] is False else result[1]
        if following is not None and following in (self._cursor, self.start):
            which = "itself" if following == self._cursor else "the first page"
            raise InputError(
                f"The page at cursor {self._cursor!r} names {which} as the next one. Return None after the last page."
            )
        if len(page) < self._offset:
            raise InputError(
                f"The page at cursor {self._cursor!r} now has {len(page)} items, but {self._offset} of it were read "
                "before. The source has changed: abandon this execution and launch a new one."
            )
        return page, following
