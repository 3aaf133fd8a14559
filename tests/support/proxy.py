"""A TCP proxy in front of one of the tests' own servers, which breaks single connections as a network does.

    with Proxy(postgres_url) as proxy:
        ...  # connect to proxy.url
        proxy.when(b"COMMIT", "stall", after=b"INSERT INTO numbers", lose="answer")
        proxy.strike("drop", rng=random)

None of this needs pytest.
"""

import contextlib
import ctypes
import select
import socket
import struct
import threading
from dataclasses import dataclass, field

from sqlalchemy import make_url

from tests.support.servers.base import HOST

FAULTS = ("stall", "drop", "half_close", "cut")
_SO_ATTACH_FILTER = 26
_REMEMBERED = 50_000


class Link:
    """One client's connection. After any fault but `cut`, the server still believes in it."""

    def __init__(self, client, server):
        self.client, self.server = client, server
        self.sent = b""
        """The end of what the client has sent."""
        self.fault = None
        self.at_answer = None

    def stall(self):
        """Forward nothing more. Packets are still acknowledged, so TCP's keepalives see nothing wrong."""
        self.fault = "stall"

    def drop(self):
        """As `stall`, and acknowledge nothing either. This needs Linux."""
        self.fault = "drop"
        accept_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # BPF: return 0
        with contextlib.suppress(OSError):
            program = struct.pack("HP", 1, ctypes.addressof(accept_nothing))
            self.client.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    def half_close(self):
        """End the client's side only."""
        self.fault = "half_close"
        _shut(self.client)

    def cut(self):
        """End both sides."""
        self.fault = "cut"
        _shut(self.client)
        _shut(self.server)


@dataclass
class Rule:
    matches: object
    fault: str
    lose: str
    skip: int
    sprung: threading.Event = field(default_factory=threading.Event)

    def spring(self, link):
        getattr(link, self.fault)()
        self.sprung.set()


class Proxy:
    """`url` is a database's or a broker's. The attribute of that name reaches the same server through the proxy."""

    def __init__(self, url):
        url = make_url(url)
        self.new_links = None
        """A fault that every new connection meets at once, or None."""
        self._target = (url.host, url.port)
        self._links, self._rules, self._lock = [], [], threading.Lock()
        self._listener = socket.create_server((HOST, 0), backlog=200)
        self.port = self._listener.getsockname()[1]
        self.url = url.set(port=self.port).render_as_string(hide_password=False)
        threading.Thread(target=self._accept, name="proxy", daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def links(self, where=lambda link: True):
        """The healthy connections for which `where` holds."""
        return [link for link in list(self._links) if link.fault is None and where(link)]

    def strike(self, fault, where=lambda link: True, *, rng=None):
        """Break the connections for which `where` holds, or one of them that `rng` picks. Returns those broken."""
        links = self.links(where)
        if rng is not None and links:
            links = [rng.choice(links)]
        for link in links:
            getattr(link, fault)()
        return links

    def when(self, sends, fault, *, after=b"", lose="request", skip=0):
        """Break the next connection that sends `sends`, having sent `after`. Returns an event that is set then.

        `sends` is bytes, or a function of the link and the data. With `lose="answer"` the server still gets the
        request. The first `skip` matches are let through.
        """

        def matches(link, data):
            return after in link.sent and (sends(link, data) if callable(sends) else sends in data)

        rule = Rule(matches, fault, lose, skip)
        with self._lock:
            self._rules.append(rule)
        return rule.sprung

    def close(self):
        _shut(self._listener)
        self._listener.close()
        for link in list(self._links):
            link.cut()
            self._forget(link)

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                link = Link(client, socket.create_connection(self._target))
            except OSError:
                client.close()
                continue
            for end in (link.client, link.server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._links.append(link)
            if self.new_links:
                getattr(link, self.new_links)()
            threading.Thread(target=self._forward, args=(link,), name="proxy link", daemon=True).start()

    def _forward(self, link):
        with contextlib.suppress(OSError, ValueError):
            poll = select.poll()
            for end in (link.client, link.server):
                poll.register(end, select.POLLIN)
            while link.fault is None and self._pass_on(link, poll.poll()[0][0] == link.client.fileno()):
                pass
        if link.fault in (None, "cut"):
            link.cut()
            self._forget(link)

    def _pass_on(self, link, from_client):
        source, target = (link.client, link.server) if from_client else (link.server, link.client)
        if link.fault is not None or not (data := source.recv(1 << 16)):
            return False
        if from_client:
            link.sent = (link.sent + data)[-_REMEMBERED:]
            self._apply_rules(link, data)
        elif link.at_answer is not None:
            link.at_answer.spring(link)
        if link.fault is None:
            target.sendall(data)
        return True

    def _apply_rules(self, link, data):
        with self._lock:
            for rule in [rule for rule in self._rules if rule.matches(link, data)]:
                rule.skip -= 1
                if rule.skip < 0:
                    self._rules.remove(rule)
                    if rule.lose == "answer":
                        link.at_answer = rule
                    else:
                        rule.spring(link)

    def _forget(self, link):
        with contextlib.suppress(ValueError):
            self._links.remove(link)
        link.client.close()
        link.server.close()


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
