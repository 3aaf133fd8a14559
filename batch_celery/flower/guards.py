"""Who may see and do what. Authentication is Flower's own."""

import asyncio
import os
import re
from base64 import b64decode
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import Any, TypeVar
from urllib.parse import urlencode

from flower.utils import strtobool
from flower.views import BaseHandler
from tornado import escape, web

from batch_celery.api.batch import BaseBatch
from batch_celery.errors import BatchError, ConfigurationError, NotFound, RepositoryUnavailable, SchemaMismatch
from batch_celery.flower import theme
from batch_celery.model import times

T = TypeVar("T")

# A pool of our own, so that a database that hangs cannot use up Flower's threads.
_threads = ThreadPoolExecutor(4, "batch-flower")
_TIMEOUT = 30.0

_MENTION = re.compile(r"\b[Ee]xecution ([0-9]{1,18})\b|(?<=\bexecutions )[0-9]{1,18}(?:, [0-9]{1,18})+\b")


class Page(BaseHandler):  # type: ignore[misc]
    tab = "Executions"
    page_size = 50

    def initialize(self, batch: BaseBatch, home: str) -> None:
        self.batch, self.home = batch, home

    @web.authenticated
    def prepare(self) -> None:
        """Authenticate every request in this one place, so that no page can forget to."""
        # Flower 2.0 lacks the setting that has Tornado make this check.
        if not self.settings.get("xsrf_cookies") and self.request.method not in ("GET", "HEAD", "OPTIONS"):
            self.check_xsrf_cookie()

    def set_default_headers(self) -> None:
        # Leave out Flower's CORS headers. Another site must neither read these pages nor put their buttons in a frame.
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Content-Security-Policy", "frame-ancestors 'self'")
        self.set_header("Cache-Control", "no-store")

    def check_xsrf_cookie(self) -> None:
        """Flower asks for the token only under OAuth. We always do, and also refuse a sibling domain's requests."""
        super().check_xsrf_cookie()
        if self.request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise web.HTTPError(403, "Cross-site request forbidden")
        web.RequestHandler.check_xsrf_cookie(self)

    @property
    def why_no_actions(self) -> tuple[int, str] | None:
        """The HTTP status and the reason if Flower's own API would refuse changes, and otherwise None."""
        options = self.application.options
        is_open = strtobool(os.environ.get("FLOWER_UNAUTHENTICATED_API") or "false")
        if not (options.basic_auth or options.auth or is_open):
            return 401, "Actions are off until Flower has authentication, or FLOWER_UNAUTHENTICATED_API is true."
        is_read_only = getattr(options, "read_only", False)  # Flower 2.0 has no such option.
        return (403, "Actions are off, because Flower is read-only.") if is_read_only else None

    @property
    def actor(self) -> str:
        """Who the history names for this request. Under basic authentication, Flower does not say who has signed in."""
        if isinstance(self.current_user, str):
            return f"{self.current_user} in Flower"
        if self.application.options.basic_auth:
            credentials = b64decode(self.request.headers["Authorization"].split()[1]).decode()
            # Flower also accepts credentials that have no colon. Those are all secret.
            name, colon, _ = credentials.partition(":")
            if name and colon:
                return f"{name} in Flower"
        return "somebody in Flower"

    async def in_thread(self, work: Callable[..., T], *args: Any) -> T:
        """All SQL goes through here, so that none holds up the rest of Flower."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(_threads.submit(work, *args)), _TIMEOUT)
        except BatchError as error:
            self.refuse(http_status(error), str(error))
        except TimeoutError:
            self.refuse(503, f"The database has not answered in {_TIMEOUT:g} s. An action may still take effect.")
        raise web.Finish

    def refuse(self, status: int, message: str) -> None:
        self.set_status(status)
        self.render("batch_refusal.html", message=message)

    def write_error(self, status_code: int, **details: Any) -> None:
        """Flower's own pages for these say little, or only "None"."""
        error = details.get("exc_info", [None, None])[1]
        if status_code not in (400, 403, 404, 405) or not isinstance(error, web.HTTPError):
            super().write_error(status_code, **details)
            return
        if not hasattr(self, "_current_user"):  # Drawing Flower's tabs must not start a sign-in.
            self.current_user = None
        messages = {
            403: "Nothing was done. Your sign-in has expired, your browser has lost or blocked Flower's cookie, or "
            "the request came from another site.",
            404: "There is no such page.",
            405: f"This address takes no {self.request.method} request.",
        }
        self.refuse(status_code, messages.get(status_code, "The request could not be read."))

    def whole_number(self, name: str) -> int | None:
        text = self.get_query_argument(name, "")
        if text and not (text.isascii() and text.isdecimal() and len(text) <= 15):
            self.refuse(400, f"{name} must be a whole number, but is {text[:50]!r}.")
            raise web.Finish
        return int(text) if text else None

    def link(self, *path: object, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return "/".join([self.home, *map(str, path)]) + (f"?{given}" if given else "")

    def linked(self, sentence: str) -> str:
        """HTML in which each "execution 44" is a link. Write it with `{% raw %}`."""
        home = escape.xhtml_escape(self.link("executions"))
        text = theme.escape_and_redact(theme.shown(sentence, 2000).encode())

        def as_links(found: re.Match[str]) -> str:
            if found[1]:
                return f'<a href="{home}/{found[1]}">{found[0]}</a>'
            return ", ".join(f'<a href="{home}/{each}">{each}</a>' for each in found[0].split(", "))

        return _MENTION.sub(as_links, text)

    def get_template_namespace(self) -> dict[str, Any]:
        def when(moment: datetime | None) -> str:
            return "" if moment is None else times.show(moment, self.capp.timezone)

        ours = {"link": self.link, "linked": self.linked, "when": when}
        return {**super().get_template_namespace(), **theme.FUNCTIONS, **ours}


class Missing(Page):
    def get(self) -> None:
        raise web.HTTPError(404)


def http_status(error: BatchError) -> int:
    unusable = isinstance(error, RepositoryUnavailable | SchemaMismatch | ConfigurationError)
    return 404 if isinstance(error, NotFound) else 503 if unusable else 409
