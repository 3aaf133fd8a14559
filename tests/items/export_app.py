"""An export to CSV, JSON Lines and Parquet whose worker is killed at the moments that its parameters name."""

import os
import signal
from pathlib import Path

import pyarrow as pa
from celery import Celery

from batch_celery import Batch, Chunk, Param, Partitioned
from batch_celery.items import CsvReader, CsvWriter, JsonLinesWriter, MultiWriter, Writer
from batch_celery.items.arrow import ParquetWriter
from tests.support.cluster import QUICK


class Killer(Writer):
    """Comes after the file writers, so it strikes when their bytes are written, flushed or published."""

    def open(self, ctx, checkpoint):
        self.ctx, self.first = ctx, None

    def write(self, items):
        self.first = items[0]["id"]
        self.pass_by(f"write {self.first}")

    def flush(self):
        self.pass_by(f"flush {self.first}")

    def finish(self):
        self.pass_by("finish")

    def pass_by(self, moment):
        victim, mark = self.ctx.params["kills"].get(moment), Path(self.ctx.params["source"]).with_name(moment)
        if victim and not mark.exists():
            mark.touch()
            if victim == "worker":
                os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


def build(url):
    app = Celery("export", broker="batch://", set_as_current=False)
    app.conf.update(QUICK, batch_database_url=url)
    files = CsvWriter(Param("csv"), encoding="utf-8-sig"), JsonLinesWriter(Param("jsonl"))
    files += (ParquetWriter(Param("parquet"), {"id": pa.string(), "text": pa.string()}),)
    step = Chunk(
        "export", reader=CsvReader(Param("source")), writer=MultiWriter(*files, Killer()), size=5, transferable=True
    )
    batch = Batch(app)
    batch.job("export", Partitioned(step, grid_size=2))
    return batch


if "EXPORT_URL" in os.environ:
    app = build(os.environ["EXPORT_URL"]).app
