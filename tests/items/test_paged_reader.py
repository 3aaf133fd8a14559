import pytest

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
