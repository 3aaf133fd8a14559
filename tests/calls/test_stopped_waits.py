"""A stop, or a reason to leave, while a step waits for a rate or for its calls."""

from functools import partial

import pytest

from batch_celery import Chunk, ForEach, Rate, Tasklet, current_step
from batch_celery.dispatch import local
from batch_celery.engine import rates
from tests.calls.service import ends

HOURLY = Rate("psp", 1, per=3600)


def step_of(kind, call, **options):
    def items(ctx):
        return [1]

    if kind == "tasklet":
        return Tasklet("call", lambda ctx: call(), **options)
    if kind == "processor":
        return Chunk("call", items, lambda rows, ctx: None, lambda item: call(), resume="count", **options)
    if kind == "writer":
        return Chunk("call", items, lambda rows, ctx: call(), resume="count", **options)
    return ForEach("call", items, lambda item, ctx: call(), resume="count", concurrency=kind, **options)


def stopping(batch, sent, *rates_in_turn):
    def call():
        ctx = current_step()
        if not batch.executions(status="STOPPED"):
            batch.execution(ctx.execution_id).stop()
            for rate in rates_in_turn:
                ctx.wait_for(rate)
                sent.append(rate.name)
        else:
            sent.append("after the restart")

    return call


@pytest.mark.parametrize("kind", ["tasklet", "processor", "writer", 1, 2])
def test_a_stop_ends_a_long_wait_and_the_restart_does_the_work(sqlite_batch, monkeypatch, kind):
    monkeypatch.setattr(rates, "_LOOK_UP_EVERY", 0.01)
    ends(sqlite_batch.job("first", Tasklet("call", lambda ctx: ctx.wait_for(HOURLY))).run())
    sent = []
    job = sqlite_batch.job("job", step_of(kind, stopping(sqlite_batch, sent, HOURLY)))

    ends(job.run(), "STOPPED")
    ends(job.run())
    assert sent == ["after the restart"]


@pytest.mark.parametrize("kind", ["tasklet", 2])
@pytest.mark.parametrize(("transferable", "count"), [(True, 1), (False, 2)])
def test_only_a_transferable_step_is_cut_short_after_a_request(sqlite_batch, monkeypatch, kind, transferable, count):
    monkeypatch.setattr(rates, "_LOOK_UP_EVERY", 0.01)
    monkeypatch.setattr(rates, "LONG_PAUSE", 0.2)
    sent, rate = [], Rate("psp", 1, per=3600 if transferable else 0.6)
    sqlite_batch.job("job", step_of(kind, stopping(sqlite_batch, sent, rate, rate), transferable=transferable)).run()

    assert len(sent) == count


def test_a_reason_to_leave_that_passes_still_hands_the_step_over(sqlite_batch, monkeypatch):
    """A worker's heartbeat can be late for a moment."""
    reasons, sent = ["the heartbeat is late"], []
    worker = partial(local.WorkerContext, reason_to_leave=lambda: reasons.pop() if reasons else None)
    monkeypatch.setattr(local, "WorkerContext", worker)

    ends(sqlite_batch.job("job", step_of(1, lambda: sent.append("sent"))).run())

    assert (reasons, sent) == ([], ["sent"])
