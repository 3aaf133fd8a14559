"""Rates, and the pauses before retries."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import pytest

from batch_celery import Chunk, DefinitionError, ForEach, Listener, Rate, Retry, Tasklet
from tests.calls.service import Service, ends
from tests.conftest import open_batch
from tests.support.payments import most_in_a_window
from tests.waiting.crank import Crank


class TooMany(Exception):
    def __init__(self, after):
        self.response = SimpleNamespace(headers={"retry-after": after})


def in_a_minute():
    return datetime.now(UTC) + timedelta(seconds=60)


@pytest.mark.parametrize(
    ("after", "least"),
    [
        (lambda: "60", 60),
        (lambda: format_datetime(in_a_minute(), usegmt=True), 57),
        (lambda: "Wed, 21 Oct 2015 07:28:00 GMT", 2),
        (lambda: "1", 2),
        (lambda: "soon", 2),
        (lambda: "nan", 2),
        (lambda: "1e99", 86_400),
    ],
)
def test_a_pause_follows_retry_after_and_has_jitter(after, least):
    pauses = {Retry(TooMany, backoff=2).pause(TooMany(after()), 1).seconds for _ in range(20)}

    assert len(pauses) == 20 and least <= min(pauses) and max(pauses) <= least * 1.35


@pytest.mark.parametrize("after", [lambda error: 60, lambda error: timedelta(minutes=1), lambda error: in_a_minute()])
def test_retry_after_can_come_from_anywhere_in_the_error(after):
    assert 57 < Retry(OSError, after=after).pause(OSError(), 1).seconds <= 75


class Retries(Listener):
    def on_retry(self, ctx, error, retry):
        ctx.state.setdefault("retries", []).append(retry)


@pytest.mark.parametrize("kind", ["processor", "writer", "one call at a time", "calls side by side"])
def test_a_long_pause_frees_the_slot_and_the_retries_are_counted_on(sqlite_batch, kind):
    def behave(item, ctx=None):
        tries.extend([item] if item == 3 else [])
        if item == 3 and len(tries) < 5:
            raise TooMany("600")
        return item

    tries, service = [], Service(behave)
    options = {"retry": Retry(TooMany, limit=2), "listeners": [Retries()], "size": 1, "resume": "count"}
    step = {
        "processor": Chunk("call", lambda ctx: range(6), lambda items, ctx: None, behave, **options),
        "writer": Chunk("call", lambda ctx: range(6), lambda items, ctx: behave(*items), **options),
        "one call at a time": service.step(6, concurrency=1, **options),
        "calls side by side": service.step(6, **options),
    }[kind]
    execution, crank = sqlite_batch.job("job", step).launch(), Crank(sqlite_batch)

    crank.run()
    assert "is waiting until" in execution.waiting_for[0] and len(tries) == 1
    crank.wake()
    crank.wake()
    assert (ends(execution, "FAILED").counts.retries, execution.steps["call"].state["retries"]) == (2, [1, 2])
    execution = execution.restart()
    crank.run()
    crank.wake()
    assert ends(execution).steps["call"].totals.written == 6
    assert set(service.repeated) <= {3}


@pytest.mark.parametrize("transferable", [False, True])
def test_a_pause_repeats_other_items_calls_only_in_a_transferable_step(sqlite_batch, transferable):
    class Stop(Listener):
        def on_retry(self, ctx, error, retry):
            transferable or execution.stop()

    def process(item):
        if item == 1:
            raise TooMany("600")

    options = {"size": 2, "resume": "count", "retry": Retry(TooMany), "listeners": [Stop()]}
    step = Chunk("call", lambda ctx: range(2), lambda items, ctx: None, process, transferable=transferable, **options)
    execution = sqlite_batch.job("job", step).launch()
    Crank(sqlite_batch).run()

    assert execution.status == ("STARTED" if transferable else "STOPPED")


def test_one_items_long_backoff_holds_up_no_other_call(sqlite_batch):
    service = Service(lambda item, ctx: item == 1 and not service.repeated and 1 / 0)
    step = service.step(retry=Retry(ZeroDivisionError, backoff=600))
    execution, crank = sqlite_batch.job("job", step).launch(), Crank(sqlite_batch)

    crank.run()
    assert (len(service.finished), service.written) == (19, []) and "to be retried" in execution.waiting_for[0]
    crank.wake()
    ends(execution)
    assert (service.written, service.repeated) == (list(range(1, 21)), [1])


def test_steps_of_any_kind_share_a_rate_that_counts_retries(batch):
    moments, rate = [], Rate("psp", 20, per=0.5)

    def behave(item, ctx):
        moments.append(time.monotonic())
        if item % 2 and item not in service.repeated:
            raise TimeoutError

    def by_hand(ctx):
        for _ in range(10):
            ctx.wait_for(rate)
            moments.append(time.monotonic())

    service, other = Service(behave), Service(lambda item, ctx: moments.append(time.monotonic()))
    jobs = [
        batch.job("threads", service.step(14, rate=rate, retry=Retry(TimeoutError))),
        batch.job("serial", other.step(10, rate=rate, concurrency=1)),
        batch.job("tasklet", Tasklet("by_hand", by_hand)),
    ]
    with ThreadPoolExecutor() as pool:
        for execution in pool.map(lambda job: job.run(), jobs):
            ends(execution)

    assert len(moments) == 41 and most_in_a_window(moments, 0.5) <= 20


def test_a_slow_caller_takes_no_more_of_a_high_rate_than_it_uses(sqlite_batch):
    def by_hand(ctx):
        for _ in range(3):
            ctx.wait_for(Rate("psp", 1000))
            assert not ctx._permits[Rate("psp", 1000)]._held
            time.sleep(0.03)

    ends(sqlite_batch.job("job", Tasklet("by_hand", by_hand)).run())


def test_a_slow_rate_frees_the_slot_and_a_deploy_can_raise_it(sqlite_batch, sqlite_url):
    service = Service()
    execution = sqlite_batch.job("job", service.step(3, rate=Rate("psp", 1, per=timedelta(hours=1)))).launch()

    Crank(sqlite_batch).run()
    Crank(sqlite_batch).wake()
    assert service.finished == [1] and "Rate('psp', 1, per=3600) allows no call yet" in execution.waiting_for[0]
    with open_batch(sqlite_url) as deployed:
        deployed.job("job", service.step(3, rate=Rate("psp", 100)))
        Crank(deployed).wake()
    ends(execution)
    assert (service.written, service.repeated) == ([1, 2, 3], [])


def test_bad_rates_are_refused(sqlite_batch):
    sqlite_batch.job("a", Service().step(rate=Rate("psp", 20)))
    sqlite_batch.job("b", Service().step(rate=Rate("psp", 20, per=timedelta(seconds=1))))

    with pytest.raises(
        DefinitionError, match=r"Rate\('psp', 20, per=1\) in step 'call' of job 'a', but Rate\('psp', 30"
    ):
        sqlite_batch.job("c", ForEach("call", lambda ctx: [], Service(), rate=Rate("psp", 30)))
    for arguments in [("psp", 0), ("psp", 1.5), ("psp", None), ("psp", 1, 0), ("", 1)]:
        with pytest.raises(DefinitionError):
            Rate(*arguments)
    by_hand = Tasklet("by_hand", lambda ctx: ctx.wait_for(Rate("psp", 30)))
    ends(sqlite_batch.job("d", by_hand).run(), "FAILED", "A name stands for one limit")
