"""The event loops for async functions. They outlast the step, since a client is tied to the loop that first used it."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future

from batch_celery.errors import StepError

_lock = threading.Lock()
_loops: dict[tuple[int, int | None], asyncio.AbstractEventLoop] = {}
"""By process and thread. The one with no thread runs in a thread of its own."""


def start(awaitable: Awaitable[object]) -> Future[object]:
    """Run it as a task in the process's own loop, with the caller's context variables."""
    _check_pool(awaitable)
    with _lock:
        if (loop := _loops.get((os.getpid(), None))) is None:
            loop = _loops[os.getpid(), None] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="batch-async-calls", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(_result_of(awaitable), loop)


def run_here(awaitable: Awaitable[object]) -> object:
    """Run it in this thread, where the step's transaction is."""
    _check_pool(awaitable)
    if (loop := _loops.get(place := (os.getpid(), threading.get_ident()))) is None:
        loop = _loops[place] = asyncio.new_event_loop()
    task = loop.create_task(_result_of(awaitable))
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # After a time limit, it must not go on during a later step.


async def _result_of(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _check_pool(awaitable: Awaitable[object]) -> None:
    # All greenlets share one thread, so the worker's other tasks would find themselves inside a running loop.
    if threading.get_ident.__module__ != "_thread":
        getattr(awaitable, "close", bool)()
        raise StepError(
            "A ForEach cannot run an async function in a gevent or eventlet pool. Give it a plain function, whose "
            "calls are greenlets there, or give the step a queue= that a prefork worker serves."
        )
