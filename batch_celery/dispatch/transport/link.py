"""Tells a `batch://` connection which app it belongs to, since Kombu gives a transport only a URL and options."""

import atexit
import multiprocessing.util
import os
import threading
import uuid
import weakref
from collections.abc import Callable

from celery import Celery, signals

from batch_celery.dispatch.config import SCHEME
from batch_celery.dispatch.internals import kombu_connection
from batch_celery.dispatch.internals.kombu_connection import Connection
from batch_celery.dispatch.transport.relay import Relay
from batch_celery.engine.repository import Repository

_OPTION = "batch_link"

_links: weakref.WeakValueDictionary[str, "Link"] = weakref.WeakValueDictionary()
_starting = threading.Lock()


class Link:
    """Marks each `batch://` connection of an app, and holds the app's relay. Other connections are left as they are."""

    def __init__(self, app: Celery, repository: Callable[[], Repository]) -> None:
        self.app, self._repository = app, repository
        self.running_relay: Relay | None = None
        key = uuid.uuid4().hex
        _links[key] = self

        def add_key(connection: Connection) -> None:
            if kombu_connection.has_scheme(connection, SCHEME):
                # An option survives clone(), and keeps two apps from sharing one of Kombu's global pools.
                kombu_connection.transport_options(connection)[_OPTION] = key

        kombu_connection.on_new_connection(app, add_key)

    @staticmethod
    def of(connection: Connection) -> "Link | None":
        return _links.get(kombu_connection.transport_options(connection).get(_OPTION, ""))

    @property
    def relay(self) -> Relay:
        """This process's relay, which starts on first use."""
        if self.running_relay is None:
            with _starting:
                if self.running_relay is None:
                    self.running_relay = Relay(self._repository())
                    # A child of multiprocessing leaves without running atexit.
                    multiprocessing.util.Finalize(None, _flush, exitpriority=0)
        return self.running_relay

    def close(self) -> None:
        """End the relay, unless a worker or a monitor in this process still listens through it."""
        if (relay := self.running_relay) is not None and not relay.subscriptions:
            self.running_relay = None
            relay.close()


def _flush(**_: object) -> None:
    for link in list(_links.values()):
        if link.running_relay is not None:
            link.running_relay.flush()


def _forget_parent() -> None:
    """Drop the parent's relays after a fork. Their threads are gone, and the parent will send their messages."""
    global _starting
    _starting = threading.Lock()
    for link in _links.values():
        link.running_relay = None


os.register_at_fork(after_in_child=_forget_parent)
atexit.register(_flush)
signals.worker_process_shutdown.connect(_flush)
