"""A worker forks pool processes while its threads are at work."""

import multiprocessing
import os
import re
import threading

import pytest

from batch_celery.dispatch.background_loop import BackgroundLoop
from batch_celery.model.caching import cached_property
from tests.support.processes import ROOT


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_use_a_property_that_a_thread_was_computing_at_the_fork():
    class Lazy:
        def __init__(self, work):
            self.work = work

        @cached_property
        def value(self):
            return self.work()

    inside, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=getattr, args=(Lazy(lambda: inside.set() or leave.wait()), "value"))
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=getattr, args=(Lazy(int), "value"))
    child.start()
    leave.set()
    child.join(20)
    child.kill()
    assert child.exitcode == 0


def test_no_module_uses_the_cached_property_that_locks():
    # What only a type checker reads never runs.
    for_type_checkers = re.compile(r"^if TYPE_CHECKING:\n(?: .*\n)+", re.MULTILINE)
    sources = (for_type_checkers.sub("", path.read_text()) for path in (ROOT / "batch_celery").rglob("*.py"))
    lines = (line for source in sources for line in source.splitlines())
    assert [line for line in lines if "functools" in line and "cached_property" in line] == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_does_not_inherit_a_lock_that_a_background_thread_holds():
    lock, inside, forking = threading.Lock(), threading.Event(), threading.Event()

    def work():
        with lock:
            inside.set()
            forking.wait()
        return 3600

    duty = BackgroundLoop("test", work, wait_after_error=3600)
    duty.start()
    inside.wait()
    # Runs just before the library's own hook, and this thread keeps the GIL until that hook waits.
    os.register_at_fork(before=forking.set)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(lock.locked()))
    child.start()
    child.join(20)
    duty.stop()
    assert child.exitcode == 0
