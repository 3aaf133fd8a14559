"""Tells a `batch://` connection which app it belongs to, since Kombu gives a transport only a URL and options."""

import atexit
import multiprocessing.util
import os
import threading
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from celery import Celery, signals

from batch_celery.dispatch import internals
from batch_celery.dispatch.config import SCHEME
from batch_celery.dispatch.transport.relay import Relay
from batch_celery.engine.repository import Repository

_OPTION = "batch_link"

_links: weakref.WeakValueDictionary[str, "Link"] = weakref.WeakValueDictionary()
_starting = threading.Lock()


class Link:
    """Connections to a real broker are left as they are."""

    def __init__(self, app: Celery, repository: Callable[[], Repository]) -> None:
        self.app, self._repository = app, repository
        self.started: Relay | None = None
        key = uuid.uuid4().hex
        _links[key] = self

        def add_key(connection: Any) -> None:
            if connection.transport_cls == SCHEME:
                # An option survives clone(), and keeps two apps from sharing one of Kombu's global pools.
                connection.transport_options[_OPTION] = key

        internals.on_new_connection(app, add_key)

    @staticmethod
    def of(connection: Any) -> "Link | None":
        return _links.get(connection.transport_options.get(_OPTION, ""))

    @property
    def relay(self) -> Relay:
        """This process's relay, which starts on first use."""
        if self.started is None:
            with _starting:
                if self.started is None:
                    self.started = Relay(self._repository())
                    # A child of multiprocessing leaves without running atexit.
                    multiprocessing.util.Finalize(None, _flush, exitpriority=0)
        return self.started

    def close(self) -> None:
        """End the relay, unless a worker or a monitor in this process still listens through it."""
        if (relay := self.started) is not None and not relay.subscriptions:
            self.started = None
            relay.close()


def _flush(**_: Any) -> None:
    for link in list(_links.values()):
        if link.started is not None:
            link.started.flush()


def _forget_parent() -> None:
    """Its thread is not in this process, and what it had queued is the parent's to send."""
    global _starting
    _starting = threading.Lock()
    for link in _links.values():
        link.started = None


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(_flush)
signals.worker_process_shutdown.connect(_flush)
