"""A worker forks pool processes while its threads are at work."""

import multiprocessing
import threading

import pytest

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
    lines = (line for path in (ROOT / "batch_celery").rglob("*.py") for line in path.read_text().splitlines())
    assert [line for line in lines if "functools" in line and "cached_property" in line] == []
