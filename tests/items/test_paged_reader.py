from dataclasses import dataclass

import pytest

from batch_celery import Chunk
from batch_celery.errors import InputError
from batch_celery.items import Origin, PagedReader
from tests.items.owners import Owner

PAGES = {None: ([1, 2, 3], "b"), "b": ([], 0), 0: ([4, 5], None)}


def test_a_failed_fetch_loses_nothing_and_can_be_tried_again():
    failed = set()

    def fetch(cursor, ctx):
        if cursor not in failed:
            failed.add(cursor)
            raise TimeoutError
        return PAGES[cursor]

    reader, items = Owner().open(PagedReader(fetch)), []
    for _ in PAGES:
        with pytest.raises(TimeoutError):
            reader.read_into(items, 10)
    reader.read_into(items, 10)
    assert items == [1, 2, 3, 4, 5]
    assert [reader.locate(index) for index in (2, 4)] == [Origin("the first page", 3), Origin("page 0", 2)]


def test_a_finished_reader_fetches_nothing_more():
    reader = Owner().open(PagedReader(lambda cursor, ctx: ([1], "")))
    assert reader.read() == 1
    assert Owner().open(PagedReader(None), reader.checkpoint()).read() is None


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (([1], None), "source has changed"),
        (([1, 2, 3], "a"), "names itself"),
        ([1, 2], "must return"),
        (({"items": []}, None), "must return"),
    ],
)
def test_a_page_that_cannot_be_right_is_an_error(page, message):
    reader = Owner().open(PagedReader(lambda cursor, ctx: ([1, 2, 3], None), start="a"))
    reader.read_into([], 2)
    with pytest.raises(InputError, match=message):
        Owner().open(PagedReader(lambda cursor, ctx: page), reader.checkpoint()).read()


def test_a_fetch_that_changes_its_cursor_and_then_fails_skips_no_page():
    outages = [TimeoutError()]

    def fetch(cursor, ctx):
        cursor["page"] += 1
        if outages:
            raise outages.pop()
        return [cursor["page"]], cursor["page"] < 3 and cursor

    reader, items = Owner().open(PagedReader(fetch, start={"page": 0})), []
    with pytest.raises(TimeoutError):
        reader.read_into(items, 10)
    reader.read_into(items, 10)
    assert items == [1, 2, 3]


def test_a_cursor_that_leads_back_to_the_first_page_is_an_error():
    reader = Owner().open(PagedReader(lambda cursor, ctx: ([cursor], (cursor + 1) % 3), start=0))
    with pytest.raises(InputError, match="cursor 2 names the first page"):
        reader.read_into([], 10)


@dataclass(slots=True)
class Ticket:
    status: str
    title: str


SHAPES = [
    lambda n, status: n,
    lambda n, status: {"status": status, "id": n},
    lambda n, status: {"kind": "x", "seen": f"{status}{n}", "orderId": n},
    lambda n, status: {"node": {"status": status, "name": f"n{n}"}},
    lambda n, status: (n // 2, n % 2, status),
    lambda n, status: Ticket(status, f"t{n}"),
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("now", "wanted"),
    [
        ([1, 2, 3, 4, 5], [3, 4, 5]),
        ([2, 1, 5, 4, 3], [5, 4, 3]),
        ([1, 2, 4, 5, 6], [4, 5, 6]),
        ([0, 1, 2, 3, 4], None),
        ([2, 3, 4, 5, 6], None),
        ([3, 4, 5, 6, 7], None),
        ([1, 3, 2, 4, 5], None),
        ([5, 4, 3, 2, 1], None),
    ],
)
def test_a_numbered_page_is_resumed_only_if_the_items_that_were_read_are_in_place(shape, now, wanted):
    reader = Owner().open(PagedReader(lambda cursor, ctx: ([shape(n, "new") for n in range(1, 6)], 2)))
    reader.read_into([], 2)
    page = [shape(n, "done" if n < 3 else "new") for n in now]
    resumed, items = Owner().open(PagedReader(lambda cursor, ctx: (page, 2)), reader.checkpoint()), []
    if wanted is None:
        with pytest.raises(InputError, match="source has changed"):
            resumed.read()
    else:
        resumed.read_into(items, 3)
        assert items == [shape(n, "new") for n in wanted]


@pytest.mark.parametrize("page_size", [10, 100])
def test_pages_of_what_is_left_are_resumed_after_the_finished_items_have_gone(sqlite_batch, page_size):
    left, written, outages = list(range(1, 31)), [], [5, 7, 13]

    def fetch(cursor, ctx):
        page = [n for n in left if n > (cursor or 0)][:page_size]
        return page, page[-1] if len(page) == page_size else None

    def write(items, ctx):
        if outages and outages[0] in items:
            raise OSError(outages.pop(0))
        written.extend(items)
        left[:] = [n for n in left if n not in items or n == 2]

    job = sqlite_batch.job("job", Chunk("work", reader=PagedReader(fetch), writer=write, size=2))
    assert [job.run().status for _ in range(4)] == ["FAILED"] * 3 + ["COMPLETED"]
    assert written == list(range(1, 31))


def test_a_checkpoint_of_version_0_1_0_is_resumed():
    reader = PagedReader(lambda cursor, ctx: PAGES[cursor])
    opened, items = Owner().open(reader, {"cursor": None, "offset": 2, "done": False}), []
    Owner().open(reader, opened.checkpoint()).read_into(items, 9)
    assert items == [3, 4, 5]
