"""A step that runs no user code is transferable unless it says otherwise."""

import pytest

from batch_celery import Chunk, Listener, Partitioned
from batch_celery.items import CsvReader, CsvWriter, MultiWriter, PagedReader, RoutingWriter, TableWriter, one_per_file

READER, WRITER = CsvReader("in.csv"), TableWriter("rows")


class OwnWriter(TableWriter):
    pass


class HearsChunks(Listener):
    def after_chunk(self, ctx): ...


class HearsJobs:
    def after_job(self, ctx, outcome): ...


def load(reader=READER, writer=WRITER, **options):
    return Chunk("load", reader, writer, **options)


@pytest.mark.parametrize(
    ("step", "listeners", "transferable"),
    [
        (load(), [], True),
        (load(writer=MultiWriter(WRITER, CsvWriter("out.csv"))), [HearsJobs()], True),
        (Partitioned(load()), [], True),
        (Partitioned(load(), one_per_file("*.csv")), [], True),
        (load(processor=dict, transferable=True), [], True),
        (load(transferable=False), [], False),
        (Partitioned(load(transferable=True), transferable=False), [], False),
        (load(processor=dict), [], False),
        (load(listeners=[HearsChunks()]), [], False),
        (load(), [HearsChunks()], False),
        (load(writer=OwnWriter("rows")), [], False),
        (load(writer=MultiWriter(WRITER, print)), [], False),
        (load(writer=RoutingWriter(len, {1: WRITER})), [], False),
        (load(PagedReader(print)), [], False),
        (Partitioned(load(), aggregate=print), [], False),
    ],
)
def test_the_default(sqlite_batch, step, listeners, transferable):
    graph = sqlite_batch.job("job", step, listeners=listeners).graph

    assert graph["steps"]["load"].get("transferable", False) is transferable
