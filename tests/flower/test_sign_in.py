"""Flower as it is deployed: behind nginx, under a prefix, with OAuth. The provider is a stand-in for Okta."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from tornado.web import create_signed_value

from tests.conftest import installed
from tests.flower.app import explode
from tests.flower.support import Site, flower_process
from tests.flower.visitor import Visitor
from tests.support.servers.base import HOST, Port, Server, find_program

COOKIE_SECRET = "only-for-this-test"


class Provider(BaseHTTPRequestHandler):
    """Signs everybody in at once, as `server.email`."""

    def do_GET(self):
        address = urlsplit(self.path)
        query = dict(parse_qsl(address.query))
        if address.path == "/v1/authorize":
            self.answer(302, {}, f"{query['redirect_uri']}?{urlencode({'code': 'the-code', 'state': query['state']})}")
        else:
            is_known = self.headers["Authorization"] == "Bearer the-token"
            self.answer(200 if is_known else 401, {"email": self.server.email, "email_verified": True})

    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        self.answer(200 if form["code"] == "the-code" else 400, {"access_token": "the-token"})

    def answer(self, status, body, location=""):
        self.send_response(status)
        self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Nginx(Server):
    """Passes /ops/flower/ on to `upstream`, and has nothing else."""

    def __init__(self, upstream):
        self.program, self.upstream = find_program("nginx", "nginx-light"), upstream
        super().__init__()

    def _command(self):
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        settings = f"""
            daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
            http {{
                access_log off; {folders}
                server {{
                    listen {HOST}:{self.port};
                    location / {{ return 404; }}
                    location /ops/flower {{
                        proxy_pass http://{HOST}:{self.upstream};
                        proxy_set_header Host $http_host;
                    }}
                }}
            }}"""
        return [self.program, "-p", self.folder, "-c", self._write("nginx.conf", settings)]

    def _answers(self):
        return Site(self.port).answers()


@pytest.fixture
def provider():
    with Port() as port, ThreadingHTTPServer((HOST, port), Provider) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.05])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def visitor(sqlite_url, provider, browser, tmp_path):
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(Port())
        url = f"http://{HOST}:{stack.enter_context(installed(Nginx, port)).port}/ops/flower"
        env = {
            "BATCH_DATABASE_URL": sqlite_url,
            "FLOWER_UNAUTHENTICATED_API": "false",
            "FLOWER_OAUTH2_OKTA_BASE_URL": f"http://{HOST}:{provider.server_port}",
        }
        options = ["--url-prefix=ops/flower", "--auth=.*@example.com", f"--cookie-secret={COOKIE_SECRET}"]
        options += ["--auth-provider=flower.views.auth.OktaLoginHandler", f"--oauth2-redirect-uri={url}/login"]
        stack.enter_context(flower_process(tmp_path, env, *options, "--oauth2-key=k", "--oauth2-secret=s", port=port))
        yield Visitor(browser, url)
        browser.delete_all_cookies()
        browser.get("about:blank")


def expire_sign_in(browser):
    old = create_signed_value(COOKIE_SECRET, "user", "ops@example.com", clock=lambda: time.time() - 40 * 86400)
    browser.add_cookie({"name": "user", "value": f'"{old.decode()}"', "path": "/"})


@pytest.mark.slow
def test_signing_in_acting_and_being_signed_out_behind_a_proxy(sqlite_batch, provider, visitor, browser):
    failed = sqlite_batch.job("payroll", explode).run()
    home = f"/batch/executions/{failed.id}"

    provider.email = "someone@example.org"
    visitor.open(home)
    visitor.sees("Access denied", "body")

    provider.email = "ops@example.com"
    visitor.open(home)
    visitor.sees("Batch", ".navbar")
    visitor.open(home)  # Flower's own sign-in forgets where the visitor was going.
    visitor.sees("Live", "#batch-refresh")
    loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
    assert f"{visitor.url}/batch/static/batch.css" in loaded
    assert all(address.startswith(f"{visitor.url}/") for address in loaded)

    expire_sign_in(browser)
    visitor.sees("reload to sign in", "#batch-refresh")
    browser.refresh()
    visitor.open(f"{home}/restart")
    expire_sign_in(browser)
    visitor.submit()
    visitor.sees("Nothing was done. Your sign-in has expired")
    assert sqlite_batch.executions() == [failed]

    visitor.click("#refusal + a")
    visitor.sees("Batch", ".navbar")
    visitor.open(home)
    visitor.click("#restart")
    visitor.submit(_reason="the rates are in")
    visitor.sees("STARTING", "#status")
    assert browser.current_url == f"{visitor.url}/batch/executions/{sqlite_batch.executions()[0].id}"
    assert (failed.history[-1].by, failed.history[-1].reason) == ("ops@example.com in Flower", "the rates are in")
