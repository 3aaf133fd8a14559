"""Makes the calls that are ready: one at a time in the step's transaction, or several at once in other threads."""

import contextvars
import inspect
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable
from concurrent.futures import Future
from queue import Queue
from typing import cast

from batch_celery.engine.rates import Permits
from batch_celery.model.context import StepContext
from batch_celery.model.for_each import ForEach
from batch_celery.runtime import context
from batch_celery.runtime.chunk.calls.call import Call
from batch_celery.runtime.chunk.calls.call_context import BesideContext, CallContext, key_prefix
from batch_celery.runtime.chunk.calls.lost_changes import LostChanges
from batch_celery.runtime.chunk.repeats import Repeats
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.interruptions import Interrupted
from batch_celery.runtime.orm.graph import states_in
from batch_celery.runtime.transaction.beside import beside, end_thread


class Runner:
    def __init__(self, claim: ClaimedUnit, step: ForEach) -> None:
        self._claim, self._step, self._prefix = claim, step, key_prefix(claim)
        self._permits = step.rate and Permits(claim.worker.repository, step.rate, step.concurrency)
        self._changed = threading.Condition()
        self.ready: deque[Call] = deque()
        self._running: set[Call] = set()
        self._ended: list[Call] = []
        """The calls that have returned or raised, until the step's thread has dealt with them."""
        self.held_until = 0.0
        """No call starts before this time."""
        self.is_halted = False

    @property
    def is_busy(self) -> bool:
        with self._changed:
            return bool(self._running or self._ended)

    @property
    def next_permit(self) -> float:
        return self._permits.next_at if self._permits else 0.0

    def add(self, call: Call, *, first: bool = False) -> None:
        with self._changed:
            self.ready.appendleft(call) if first else self.ready.append(call)
            self._changed.notify_all()

    def ended(self) -> list[Call]:
        with self._changed:
            return list(self._ended)

    def note_handled(self, call: Call) -> None:
        with self._changed:
            self._ended.remove(call)
            self._changed.notify_all()

    def halt(self) -> None:
        """Start no more calls."""
        with self._changed:
            self.is_halted = True
            self._changed.notify_all()

    def advance(self, seconds: float) -> None:
        """Return when a call has ended, or after about this long."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise what has gone wrong apart from any one call."""

    def close(self) -> None:
        self.halt()

    def _take_permit(self) -> float | None:
        """The time by which the next call must start, or None if it may not start yet."""
        if time.monotonic() < self.held_until:
            return None
        return self._permits.take() if self._permits else math.inf

    def _time_to_permit(self) -> float:
        return max(0.0, max(self.held_until, self.next_permit) - time.monotonic())

    def _enter(self, call: Call, shared: object) -> StepContext:
        call.error, call.was_told_to_stop = None, False
        ctx = CallContext(self._claim, shared, self._prefix, call, has_turn=self._permits is not None)
        return cast(StepContext, ctx)


class InTransaction(Runner):
    """For concurrency=1. A call that raises is undone. The caller must commit after one that returns."""

    def __init__(self, claim: ClaimedUnit, step: ForEach, repeats: Repeats) -> None:
        super().__init__(claim, step)
        self._repeats = repeats

    def advance(self, seconds: float) -> None:
        if self.is_halted or not self.ready:
            time.sleep(0 if self.is_halted else seconds)
        elif self._take_permit() is None:
            time.sleep(min(seconds, self._time_to_permit()))
        else:
            self._run(call := self.ready.popleft())
            self._ended.append(call)

    def _run(self, call: Call) -> None:
        claim, scopes = self._claim, self._claim.transaction.scopes
        token = context.running.set(ctx := self._enter(call, claim.ctx))
        changes, sql_writes = LostChanges(claim, self._step, call.item), claim.transaction.sql_writes
        scopes.start()
        try:
            with claim.objects.chunk(), claim.objects.write():
                with self._repeats.calling("process"):
                    result = self._step.fn(call.item, ctx)
                    if inspect.isawaitable(result):
                        from batch_celery.runtime.chunk.calls import event_loops

                        result = event_loops.run_here(result)
                claim.objects.release()
                if not self._step.has_writer and states_in(call.item):
                    claim.objects.check_write([call.item], sql_writes, is_part=True)
                result = changes.kept_in(result)
                scopes.keep()
        except (Exception, Interrupted) as error:
            call.error = error
            scopes.undo()
            return
        finally:
            scopes.stop()
            context.running.reset(token)
        call.note_result(self._step, result)


class Beside(Runner):
    """One thread starts the calls, so that they go on while the step's own thread reads, writes and commits.

    The threads are daemons, unlike those of a `ThreadPoolExecutor`. A call that hangs past a time limit must not keep
    the process from ending.
    """

    def __init__(self, claim: ClaimedUnit, step: ForEach) -> None:
        super().__init__(claim, step)
        self._shared = BesideContext(claim, lambda: self.is_halted)
        self._variables = contextvars.copy_context()
        self._variables.run(beside.set, claim.transaction)
        self._is_async = inspect.iscoroutinefunction(step.fn)
        self._work: Queue[tuple[Call, float] | None] = Queue()
        self._threads = 0
        self._tasks: set[Future[object]] = set()
        self._error: BaseException | None = None
        self._starter = threading.Thread(
            target=self._variables.copy().run, args=(self._start_calls,), name="batch-calls", daemon=True
        )
        self._starter.start()

    def advance(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or (self.is_halted and not self._running), seconds)

    def check(self) -> None:
        if self._error is not None:
            raise self._error
        self._shared.state.check()
        self._shared.job_state.check()

    def close(self) -> None:
        super().close()
        for _ in range(self._step.concurrency):
            self._work.put(None)
        for task in list(self._tasks):
            task.cancel()

    def _start_calls(self) -> None:
        try:
            while self._wait_for_room():
                start_by = self._take_permit()
                with self._changed:
                    if start_by is None:
                        self._changed.wait(min(1.0, self._time_to_permit()))
                    elif self._has_room() and not self.is_halted:
                        self._start(self.ready.popleft(), start_by)
        except BaseException as error:
            self._error = error

    def _wait_for_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.is_halted or self._has_room())
            return not self.is_halted

    def _has_room(self) -> bool:
        # An error may be the one that ends the step, so nothing starts until the step's thread has looked at it.
        has_error = any(call.error is not None for call in self._ended)
        return bool(self.ready) and len(self._running) < self._step.concurrency and not has_error

    def _start(self, call: Call, start_by: float) -> None:
        if self._is_async:
            self._start_task(self._run_async(call, start_by))
        else:
            if self._threads <= len(self._running):
                threading.Thread(target=self._serve, name=f"batch-call-{self._threads}", daemon=True).start()
                self._threads += 1
            self._work.put((call, start_by))
        self._running.add(call)

    def _start_task(self, awaitable: Awaitable[object]) -> Future[object]:
        from batch_celery.runtime.chunk.calls import event_loops  # asyncio is slow to import.

        self._tasks.add(task := event_loops.start(awaitable))
        task.add_done_callback(self._tasks.discard)
        return task

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            self._variables.copy().run(self._run, *work)
        end_thread()

    def _run(self, call: Call, start_by: float) -> None:
        if (ctx := self._begin(call, start_by)) is None:
            return
        try:
            changes = LostChanges(self._claim, self._step, call.item)
            result = self._step.fn(call.item, ctx)
            if inspect.isawaitable(result):
                result = self._start_task(result).result()
            call.note_result(self._step, changes.kept_in(result))
        except BaseException as error:
            call.error = error
        self._end(call)

    async def _run_async(self, call: Call, start_by: float) -> None:
        if (ctx := self._begin(call, start_by)) is None:
            return
        try:
            changes = LostChanges(self._claim, self._step, call.item)
            result = await cast(Awaitable[object], self._step.fn(call.item, ctx))
            call.note_result(self._step, changes.kept_in(result))
        except BaseException as error:
            call.error = error
        self._end(call)

    def _begin(self, call: Call, start_by: float) -> StepContext | None:
        """None if its permit has lapsed on the way to this thread. The call then waits for another."""
        if time.monotonic() > start_by:
            with self._changed:
                self._running.remove(call)
                self.add(call, first=True)
            return None
        context.running.set(ctx := self._enter(call, self._shared))
        return ctx

    def _end(self, call: Call) -> None:
        with self._changed:
            self._running.remove(call)
            self._ended.append(call)
            self._changed.notify_all()
