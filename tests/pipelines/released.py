"""The app whose runs are in released.sql, as version 0.1.0 stored them."""

from batch_celery import Chunk, Skip, Tasklet
from batch_celery.pipelines import After, External, Member, Pipeline, Rerun


def define(batch, log, *, broken=False, added=False):
    def work(ctx):
        log.append(ctx.job_name)
        if broken and ctx.job_name == "post":
            raise RuntimeError("broken")

    rates, post, report, audit = (
        batch.job(name, Tasklet("work", work)) for name in ("rates", "post", "report", "audit")
    )
    skip = Skip(ValueError, limit=1, exit_code="COMPLETED WITH SKIPS")
    load = batch.job(
        "load",
        Chunk(
            "load",
            lambda ctx: ["1", "x"],
            lambda items, ctx: log.append("load"),
            processor=int,
            resume="count",
            skip=skip,
        ),
    )
    again = Rerun(limit=5, when=lambda upstream, params: not broken)
    members = [
        load,
        Member(post, after=[load, External(rates)], triggers=[again]),
        Member(report, after=After(load, states="COMPLETED"), new=True),
    ]
    Pipeline(
        batch, "failed", [*members, *([Member(batch.job("mail", Tasklet("work", work)), after=post)] if added else [])]
    )
    Pipeline(batch, "waiting", [Member(report, after=External(audit))])
