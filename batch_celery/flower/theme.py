"""Our templates beside Flower's, and how values are written in them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tornado import escape, template

from batch_celery.flower.layout import clip
from batch_celery.model.results import SkippedItem
from batch_celery.model.text import redact, redact_record, storable, without_secrets

_TEMPLATES = Path(__file__).with_name("templates")
_END_OF_TABS = "</ul>"
_TAB = """<li class="nav-item"><a class="nav-link{% if active_tab == 'batch' %} active{% end %}"
 href="{{ reverse_url('main') }}batch" {% if active_tab == 'batch' %}aria-current="page"{% end %}>Batch</a></li>"""


class Loader(template.Loader):
    def __init__(self, flower_templates: str) -> None:
        super().__init__(flower_templates, namespace={escape_and_redact.__name__: escape_and_redact})
        navbar = Path(flower_templates, "navbar.html").read_text(encoding="utf-8")
        if _END_OF_TABS not in navbar:
            raise LookupError("Flower's navbar.html has no list of tabs. Install batch-celery with its [flower] extra.")
        self._sources = {path.name: path.read_text(encoding="utf-8") for path in _TEMPLATES.iterdir()}
        self._sources["navbar.html"] = navbar.replace(_END_OF_TABS, _TAB + _END_OF_TABS, 1)
        for name in self._sources:
            self.load(name)

    def _create_template(self, name: str) -> template.Template:
        if name in self._sources:
            return template.Template(self._sources[name], name=name, loader=self, autoescape=escape_and_redact.__name__)
        return super()._create_template(name)


def escape_and_redact(value: bytes) -> str:
    """Everything that our templates write goes through here, since even a partition's name may hold a password."""
    return escape.xhtml_escape(redact(value.decode()))


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}" if isinstance(value, float) and value < 100 else f"{value:,.0f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{max(0.0, seconds) * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def shown(value: object, limit: int = 500) -> str:
    """The start of a user's value. Passwords are removed before the cut, since a cut URL may not be recognised."""
    return storable(clip(redact(str(value)), limit), limit)


def pairs(values: Mapping[str, Any], limit: int = 160) -> str:
    return shown("  ".join(f"{name}={value}" for name, value in without_secrets(values).items()), limit)


def record_of(skip: SkippedItem) -> str | None:
    return skip.record and redact_record(skip.record, skip.header)


FUNCTIONS = {function.__name__: function for function in (number, duration, shown, pairs, record_of)}
