"""Flower as a process and in this one, and a browser."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import sys
import threading
from html.parser import HTMLParser
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock
from urllib.parse import urlencode

from selenium import webdriver
from tornado.web import RequestHandler

from tests.support.processes import ROOT, Process
from tests.support.servers.base import HOST, Port, find_program
from tests.support.waiting import wait_until


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


class Site:
    """Follows no redirect and keeps no cookie."""

    def __init__(self, port):
        self.port, self.url = port, f"http://{HOST}:{port}"

    def request(self, method, path, headers=None, body=None):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode(errors="replace"))

    def answers(self):
        with contextlib.suppress(ConnectionRefusedError):
            return bool(self.get("/healthcheck"))
        return False

    def get(self, path, headers=None):
        return self.request("GET", path, headers)

    def page(self, path, headers=None):
        response = self.get(path, headers)
        assert response.status == 200, response.text
        return response.text

    def post(self, path, headers=None, *, token=True):
        """With `token`, it has the cookie's token. It is no action's form: for that, see `OpenForm`."""
        headers = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
        headers["Cookie"] = "; ".join(filter(None, ["_xsrf=abcd", headers.get("Cookie")]))
        return self.request("POST", path, headers, "_xsrf=abcd" if token else "")

    def json(self, path):
        return json.loads(self.page(path))

    def metrics(self):
        return {name: float(value) for name, value in re.findall(r"^(batch_.*) (\S+)$", self.page("/metrics"), re.M)}


@contextlib.contextmanager
def flower_process(folder, env, *args, app="tests.flower.app", port=None):
    """`celery -A APP flower`, with its API open."""
    with contextlib.nullcontext(port) if port else Port() as port:
        command = [sys.executable, "-m", "celery", "-A", app, "flower", f"--address={HOST}", f"--port={port}", *args]
        env = os.environ | {"PYTHONPATH": str(ROOT), "FLOWER_UNAUTHENTICATED_API": "true"} | env
        process = Process(command, folder / f"flower-{port}.log", env=env, cwd=folder, forked=True)
        site = Site(port)
        site.process = process
        try:
            wait_until(lambda: site.answers() or not process.running, what="Flower to start")
            assert process.running, process.log()
            yield site
        finally:
            process.kill()
            print(process.log())


@contextlib.contextmanager
def flower_thread(app, **given):
    """Flower's web application alone, which starts much sooner. It captures no events."""
    from flower.app import Flower
    from flower.options import default_options
    from flower.urls import settings

    options = SimpleNamespace(**{name.replace("-", "_"): value for name, value in default_options.items()})
    vars(options).update(address=HOST, **given)
    running = SimpleNamespace(site=None)
    RequestHandler._template_loaders.clear()  # Tornado keeps them for the process, which in real use has one Flower.

    async def serve():
        flower = Flower(capp=app, options=options, **settings)
        running.loop, running.stop = asyncio.get_running_loop(), asyncio.Event()
        if hasattr(flower, "start_http_server"):  # In Flower 2.0, `start` opens the port.
            flower.start_http_server()
        with mock.patch.multiple(flower, events=mock.DEFAULT, io_loop=mock.DEFAULT, update_workers=mock.DEFAULT):
            flower.start()
        running.site = Site(options.port)
        await running.stop.wait()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    with Port() as options.port:
        thread.start()
        wait_until(lambda: running.site or not thread.is_alive(), what="Flower to start")
        try:
            yield running.site
        finally:
            running.loop.call_soon_threadsafe(running.stop.set)
            thread.join()


def chromium():
    """A headless browser that can resolve no name, so it reaches nothing but the loopback address."""
    options = webdriver.ChromeOptions()
    options.binary_location = str(find_program("chromium", "chromium"))
    service = webdriver.ChromeService(str(find_program("chromedriver", "chromium-driver")))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", "window-size=1400,1000"]:
        options.add_argument(f"--{flag}")
    options.add_argument(f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}")
    # Keep one renderer from page to page, and preload none of the browser's own pages. That saves a fifth of the CPU.
    costly = "RenderDocument,ProactivelySwapBrowsingInstance,SpareRendererForSitePerProcess,PreloadTopChromeWebUI"
    costly += ",WebUIOmniboxPopup,WebUIOmniboxAimPopup,PaintHolding"
    for flag in ("disable-back-forward-cache", "disable-site-isolation-trials", f"disable-features={costly}"):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # Chromium will not start its sandbox as root.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    driver = webdriver.Chrome(options, service)
    # Timers run ten times as fast, so that no test sits out the seconds between two refreshes of a page.
    hasty = "{ const later = setTimeout; setTimeout = (run, delay, ...rest) => later(run, delay / 10, ...rest) }"
    driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": hasty})
    return driver


def text_of(page):
    """Roughly what a reader sees, still escaped."""
    return " ".join(re.sub(r"<[^>]*>", " ", page.partition('id="batch-content"')[2]).split())


class OpenForm(HTMLParser):
    """An action's form as a browser holds it. `send` may be called again, as by a double click or a reload."""

    def __init__(self, site, path, headers=None):
        super().__init__()
        self.site, self.path, self.values, self._field = site, path, {}, None
        self.headers = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
        self.headers["Cookie"] = "; ".join(filter(None, ["_xsrf=abcd", self.headers.get("Cookie")]))
        self.page = site.page(path, self.headers)
        self.feed(self.page[self.page.index('<form id="action"') :])

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag == "input" and "name" in given and (given.get("type") != "checkbox" or "checked" in given):
            self.values[given["name"]] = given.get("value") or ""
        elif tag in ("select", "textarea"):
            self._field, self.values[given["name"]] = given["name"], ""
        elif tag == "option" and "selected" in given:
            self.values[self._field] = given["value"]

    def handle_data(self, data):
        if self.lasttag == "textarea" and self._field:
            self.values[self._field] = data.removeprefix("\n")

    def handle_endtag(self, tag):
        if tag == "textarea":
            self._field = None

    def send(self, values=None, *, site=None):
        """Return the page that the browser ends on. Its `headers["Location"]` is that page's address."""
        site = site or self.site
        response = site.request("POST", self.path, self.headers, urlencode(self.values | (values or {})))
        if response.status != 303:
            return response
        return site.get(response.headers["Location"], self.headers)._replace(headers=response.headers)
