"""Defines a chunk case through the public API, plays its runs, and reports them in the form of `expect`."""

import uuid
from collections import Counter

import sqlalchemy as sa

from batch_celery import AlreadyComplete, Chunk, Retry, Skip
from batch_celery.items import Reader

WRITTEN = sa.Table(
    "written",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("job", sa.String(32), index=True),
    sa.Column("item", sa.Integer),
)


class Skippable(Exception):
    pass


class Retryable(Exception):
    pass


class Both(Skippable, Retryable):
    pass


KINDS = {"skippable": Skippable, "retryable": Retryable, "both": Both, "fatal": RuntimeError}


class Errors:
    """The errors of the present run."""

    def start_run(self, errors):
        self.errors = {(error["phase"], error["item"]): error for error in errors}
        self.attempts = Counter()

    def check(self, phase, item):
        if error := self.errors.get((phase, item)):
            self.attempts[phase, item] += 1
            if self.attempts[phase, item] <= error.get("times", float("inf")):
                raise KINDS[error["kind"]](f"{phase} {item}")


class Numbers(Reader):
    def __init__(self, count, errors):
        self.count, self.errors = count, errors

    def open(self, ctx, checkpoint):
        self.position = checkpoint or 0

    def read(self):
        if self.position == self.count:
            return None
        self.position += 1
        try:
            self.errors.check("read", self.position)
        except Exception as error:
            self.position -= type(error) is Retryable
            raise
        return self.position

    def checkpoint(self):
        return self.position


class ChunkCase:
    def __init__(self, batch, engine, case):
        WRITTEN.create(engine, checkfirst=True)
        self.engine, self.case, self.errors = engine, case, Errors()
        self.job = batch.job(uuid.uuid4().hex, self.step())

    def step(self, **options):
        case = self.case
        options = {"processor": self.process, "writer": self.write, "size": case["chunk_size"]} | options
        return Chunk(
            "step",
            reader=Numbers(case["items"], self.errors),
            skip=Skip(Skippable, limit=case["skip_limit"]) if case["skip_limit"] else None,
            retry=Retry(Retryable, limit=case["retry_limit"]) if case["retry_limit"] else None,
            **options,
        )

    def process(self, item):
        self.errors.check("process", item)
        return None if item in self.case["filter"] else item

    def write(self, items, ctx):
        for item in items:
            self.errors.check("write", item)
        self.store(items, ctx)

    def store(self, items, ctx):
        ctx.connection.execute(WRITTEN.insert(), [{"job": self.job.name, "item": item} for item in items])

    def written(self):
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.select(WRITTEN.c.item).filter_by(job=self.job.name).order_by("id")))

    def run(self, errors):
        self.errors.start_run(errors)
        return self.job.run()

    def play(self):
        return [self.observe(run["errors"]) for run in self.case["runs"]]

    def observe(self, errors):
        before = self.written()
        try:
            execution = self.run(errors)
        except AlreadyComplete:
            return {"refused": "already_complete"}
        (step,), after = execution.steps, self.written()
        assert step.status == execution.status
        assert after[: len(before)] == before
        counts = {"write": step.counts.written}
        if step.status == "COMPLETED":
            counts |= {"read": step.counts.read, "filter": step.counts.filtered}
            counts |= {
                f"{phase}_skip": getattr(step.counts, f"{phase}_skips") for phase in ("read", "process", "write")
            }
        return {"status": str(step.status), "written": after[len(before) :], "counts": counts}
