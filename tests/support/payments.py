"""A payment service on loopback, and the step that charges through it."""

import json
import random
import threading
import time
import urllib.error
import urllib.request
from bisect import bisect_right
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from batch_celery import ForEach, Retry, Skip

DECLINED_EVERY = 50
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Declined(Exception):
    pass


def is_declined(number):
    return number % DECLINED_EVERY == 7


class Payments(ThreadingHTTPServer):
    """It charges once for each key. `trouble` is the share of requests that get a 429, or a 500 after their charge."""

    request_queue_size = 128

    def __init__(self, latency=0.2, trouble=0.02):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.latency, self.trouble, self.random = latency, trouble, random.Random(1)
        self.lock = threading.Lock()
        self.arrived, self.sent, self.statuses = [], [], Counter()
        self.charges = {}
        """The run and the number that each key has charged."""
        self.shared_keys = []
        self.answered = Counter()
        """How often each run and number got a final answer."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Its clients get killed."""

    def charged(self, run):
        with self.lock:
            return sorted(number for each, number in self.charges.values() if each == run)

    def answer(self, request):
        item = request["run"], request["number"]
        with self.lock:
            self.arrived.append(time.monotonic())
            self.sent.append(request["sent"])
            luck = self.random.random() / (self.trouble or 1e-12)
            status = 429 if luck < 0.5 else 402 if is_declined(item[1]) else 500 if luck < 1 else 200
            if status in (200, 500) and self.charges.setdefault(request["key"], item) != item:
                self.shared_keys.append(item)
            self.answered[item] += status in (200, 402)
            self.statuses[status] += 1
        time.sleep(self.latency)
        return status


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status = self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()

    def log_message(self, *arguments):
        pass


def most_in_a_window(moments, seconds=1.0):
    moments = sorted(moments)
    return max((bisect_right(moments, each + seconds) - index for index, each in enumerate(moments)), default=0)


def charge(number, ctx):
    request = {"sent": time.monotonic(), "key": ctx.idempotency_key, "run": ctx.params["run"], "number": number}
    try:
        _direct.open(ctx.params["service"], json.dumps(request).encode(), timeout=30).close()
    except urllib.error.HTTPError as error:
        error.close()
        if error.code == 402:
            raise Declined(number) from None
        raise
    return {"run": ctx.params["run"], "n": number}


def charging(reader, **options):
    usual = {"concurrency": 8, "resume": "count", "transferable": True}
    policies = {"retry": Retry(OSError, limit=8, backoff=0.2), "skip": Skip(Declined, limit=10_000)}
    return ForEach("charge", reader, charge, key=lambda number: number, **usual | policies | options)
