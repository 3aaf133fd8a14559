"""Reads a source that comes in pages, such as an HTTP API."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from batch_celery.errors import InputError
from batch_celery.items import page_shifts
from batch_celery.items.page_identity import PageIdentity
from batch_celery.items.reading import BulkReader, find_delivered
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Origin
from batch_celery.model.keys import Peeking

T = TypeVar("T")


class PagedReader(BulkReader[T], Peeking[T]):
    """Calls `fetch(cursor, ctx)`, which returns a page's items and the next cursor, or None after the last page.

    The first cursor is `start`. A cursor is any JSON value. To resume inside a page, the reader fetches it again,
    and fails if it can no longer tell which of the items are left. It also fetches some numbered pages twice, to see
    that no items have moved up into them.
    """

    calls_user_code = True

    def __init__(self, fetch: Callable[[Any, StepContext], tuple[Iterable[T], Any]], *, start: object = None) -> None:
        self.fetch = fetch
        self.start = start

    def open(self, ctx: StepContext, checkpoint: Mapping[str, Any] | None) -> None:
        self._ctx = ctx
        saved = checkpoint or {"cursor": self.start, "offset": 0, "done": False}
        self._cursor, self._offset, self._done = saved["cursor"], saved["offset"], saved["done"]
        self._page: list[T] | None = None
        self._next: object = None
        self._before: dict[str, Any] | None = saved.get("page")
        """What the page held at the checkpoint, until it is fetched again. Version 0.1.0 did not store that."""
        self._delivered: list[tuple[object, int, int]] = []
        self._previous: dict[str, Any] | None = saved.get("previous")
        """The page that was just finished, if pages go by number."""
        self._refetch_budget = page_shifts.RefetchBudget()
        self._has_committed = True
        """Whether the step may have changed the source since `peek` last fetched a page."""

    def peek(self) -> list[T]:
        # With no item to give, `_take` only moves on to the next page.
        while not self._done and not (self._page and self._offset < len(self._page)):
            self._take([], 0, may_have_shifted=self._has_committed)
            self._has_committed = False
        return [] if self._page is None else [self._page[self._offset]]

    def read_into(self, items: list[T], limit: int) -> None:
        may_have_shifted = True  # The step has run since the last fetch.
        while limit and not self._done:
            fetches = self._page is None
            limit -= self._take(items, limit, may_have_shifted=may_have_shifted)
            may_have_shifted &= not fetches

    def _take(self, items: list[T], limit: int, *, may_have_shifted: bool) -> int:
        """Append up to `limit` items of one page, and return their number."""
        if self._page is None:
            page, following = self._fetch(self._cursor)
            self._check_previous(page, is_due=may_have_shifted)
            self._page = self._start_page(page, following)
        taken = self._page[self._offset : self._offset + limit]
        items += taken
        self._delivered.append((self._cursor, self._offset, len(taken)))
        self._offset += len(taken)
        if self._offset == len(self._page):
            self._previous = self._describe_finished()
            self._cursor, self._offset, self._page, self._done = self._next, 0, None, self._next is None
        return len(taken)

    def checkpoint(self) -> dict[str, object]:
        self._delivered, self._has_committed = [], True
        place = {"cursor": self._cursor, "offset": self._offset, "done": self._done}
        if self._previous is not None:
            place["previous"] = self._previous
        return place | {"page": self._before or self._describe_page()} if self._offset else place

    def locate(self, index: int) -> Origin:
        cursor, place = find_delivered(self._delivered, index)
        return Origin("the first page" if cursor is None else f"page {cursor}", place + 1)

    def _fetch(self, cursor: object) -> tuple[list[T], object]:
        """Fetch a page and the next cursor. It changes no state, not even `cursor`, so it can be retried."""
        result: Any = self.fetch(copy.deepcopy(cursor), self._ctx)
        if not isinstance(result, tuple) or len(result) != 2 or isinstance(result[0], dict | str | bytes):
            raise InputError(f"PagedReader's fetch must return (list of items, next cursor), not {result!r:.80}.")
        # Many APIs mark the last page with an empty or false cursor, which would fetch the first page again.
        page, following = list(result[0]), None if result[1] == "" or result[1] is False else result[1]
        if following is not None and following in (cursor, self.start):
            which = "itself" if following == cursor else "the first page"
            raise InputError(
                f"The page at cursor {cursor!r} names {which} as the next one. Return None after the last page."
            )
        return page, following

    def _describe_finished(self) -> dict[str, Any] | None:
        size = self._offset
        if not (self._is_in_place and 0 < size <= page_shifts.MOST_ITEMS and self._next is not None):
            return None
        if not page_shifts.is_numbered(self._cursor, self._next, size):
            return None
        return {"cursor": self._cursor, "fields": self._identity.fields, "names": self._identity.names()}

    def _check_previous(self, page: list[T], *, is_due: bool) -> None:
        previous = self._previous if is_due and self._refetch_budget.is_left else None
        if previous is not None:
            again, following = self._fetch(previous["cursor"])
            # With paging by key, a page that gains later items also gets a new next cursor, and nothing is lost.
            if following in (None, self._cursor) and page_shifts.has_shifted(previous, again, page):
                raise InputError(
                    f"Step {self._ctx.step_name!r} had read the page before cursor {self._cursor!r}. Items have since "
                    "left the source, and others have moved up into that page, so going on would pass them over. "
                    "Page by the last item's key, not by number, or remove the items in a later step. Then abandon "
                    "this execution and launch a new one, which reads all that the source now gives, including any "
                    "items that are done."
                )
        self._refetch_budget.count_page(was_checked=previous is not None)
        self._previous = None

    def _describe_page(self) -> dict[str, Any] | None:
        if self._page is None:
            return None
        identity, offset, size = self._identity, self._offset, len(self._page)
        return {
            "fields": identity.fields,
            "read": identity.of(0, offset) if self._is_in_place else None,
            "unread": identity.of(offset, size),
            "left": size - offset,
            "next": self._next,
        }

    def _start_page(self, page: list[T], following: object) -> list[T]:
        before, offset = self._before, self._offset
        identity = PageIdentity(page, before["fields"] if before else None)
        is_in_place = len(page) >= offset and (before is None or before["read"] == identity.of(0, offset))
        if not is_in_place:
            if before is None or (start := _find_unread(before, offset, identity, len(page), following)) is None:
                raise self._changed()
            # Deliver only the items that were unread, and go on with the stored next cursor, as if there had been no
            # stop.
            page, following, self._offset = page[: start + before["left"]], before["next"], start
        self._next, self._identity, self._is_in_place, self._before = following, identity, is_in_place, None
        return page

    def _changed(self) -> InputError:
        page = "the first page" if self._cursor is None else f"the page at cursor {self._cursor!r}"
        return InputError(
            f"Step {self._ctx.step_name!r} had read {self._offset} items of {page}, which now has others in their "
            "place. The source has changed, so going on could lose or repeat items. Restore the page and restart. Or "
            "abandon this execution and launch a new one, which reads all that the source now gives, including any "
            "items that are done. Paging by the last item's key, not by number, keeps items in their pages."
        )


def _find_unread(
    before: dict[str, Any], offset: int, identity: PageIdentity, size: int, following: object
) -> int | None:
    """Where the unread items now start, if finished ones have left the page and no later page has shifted."""
    left, was_last = before["left"], before["next"] is None
    starts = range(min(offset, size - left), -1, -1)
    start = next((start for start in starts if identity.of(start, start + left) == before["unread"]), None)
    if start is None or was_last:
        return start
    # The page has gained items at its end. With paging by key, its next cursor has changed too, and resuming is safe.
    # With numbered pages the cursor is the same, and those items would be missed.
    return start if start + left == size or following not in (None, before["next"]) else None
