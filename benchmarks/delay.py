"""python -m benchmarks.delay PORT SERVER_PORT SECONDS: a proxy on loopback that holds back what clients send.

It runs in a process of its own, so that it never waits for the client's interpreter lock.
"""

import contextlib
import selectors
import socket
import sys
import time
from collections import deque

from tests.support.servers.base import HOST


def serve(port, server_port, seconds):
    # Unlike epoll, select has time-outs of less than a millisecond.
    selector, held = selectors.SelectSelector(), deque()
    listener = socket.create_server((HOST, port), backlog=128)
    selector.register(listener, selectors.EVENT_READ)
    print("listening", flush=True)
    while True:
        for key, _ in selector.select(max(0, held[0][0] - time.monotonic()) if held else None):
            if key.fileobj is listener:
                client, server = listener.accept()[0], socket.create_connection((HOST, server_port))
                for source, target in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(source, selectors.EVENT_READ, (target, source is client))
                continue
            target, is_request = key.data
            if not (data := receive(key.fileobj)):
                selector.unregister(key.fileobj)
            if is_request:
                held.append((time.monotonic() + seconds, target, data))
            else:
                forward(target, data)
        while held and held[0][0] <= time.monotonic():
            forward(*held.popleft()[1:])


def receive(source):
    with contextlib.suppress(OSError):
        return source.recv(1 << 16)
    return b""


def forward(target, data):
    with contextlib.suppress(OSError):
        if data:
            target.sendall(data)
        else:
            target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
