"""A service in memory, which notes every call."""

import threading
from collections import Counter

from batch_celery import ForEach


class Service:
    """`behave(item, ctx)` runs at the start of each call, and may wait or raise."""

    def __init__(self, behave=lambda item, ctx: None):
        self.behave, self.calls, self.finished, self.written = behave, [], [], []
        self.changed = threading.Condition()

    def __call__(self, item, ctx):
        self.calls.append((item, ctx.idempotency_key))
        self.behave(item, ctx)
        with self.changed:
            self.finished.append(item)
            self.changed.notify_all()
        return {"id": item}

    def write(self, results, ctx):
        self.written += [each["id"] for each in results]

    def wait_for(self, *items):
        with self.changed:
            assert self.changed.wait_for(lambda: set(items) <= set(self.finished), 30), self.finished

    @property
    def repeated(self):
        return sorted(item for item, count in Counter(item for item, _ in self.calls).items() if count > 1)

    def keys_are_one_to_one(self):
        return len(set(self.calls)) == len(dict(self.calls)) == len({key for _, key in self.calls})

    def step(self, count=20, **options):
        usual = {"concurrency": 4, "resume": "count", "writer": self.write}
        return ForEach("call", lambda ctx: range(1, count + 1), self, **usual | options)


def ends(execution, status="COMPLETED", text=""):
    __tracebackhide__ = True
    error = execution.error
    assert execution.status == status, error and error.traceback
    assert text in (error.message if error else ""), error and error.traceback
    return execution
