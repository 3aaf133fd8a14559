"""The `batch_*` settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import UTC, timedelta, tzinfo
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from batch_celery.errors import BatchError, ConfigurationError, DefinitionError

if TYPE_CHECKING:
    from sqlalchemy import URL

Duration: TypeAlias = float | timedelta
Handler: TypeAlias = Literal["broker", "database"]

BROKER: Handler = "broker"
DATABASE: Handler = "database"
LOCAL = "local"
"""The handler of units that `job.run` keeps for its own process."""

DEFAULT_FILE = "batch.sqlite3"

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def seconds(value: Any, what: str, error: type[BatchError] = DefinitionError, *, zero: bool = False) -> float:
    try:
        number = value.total_seconds() if isinstance(value, timedelta) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and (number > 0 or (zero and number == 0))):
        raise error(f"{what} must be a positive number of seconds or a timedelta, but is {value!r}.")
    return number


def _boolean(value: object, setting: str) -> bool:
    """A value from the environment is text."""
    text = str(value).lower()
    if text not in _TRUE + _FALSE:
        raise ConfigurationError(f"{setting} must be true or false, but is {value!r}.")
    return text in _TRUE


@dataclass(frozen=True)
class Settings:
    database_url: "str | URL" = field(repr=False)
    mode: Handler
    has_broker: bool
    prefetch_multiplier: int = 4
    """Celery's `worker_prefetch_multiplier`."""
    timezone: tzinfo = UTC
    """Celery's `timezone`, in which times are shown."""
    heartbeat_interval: float = 3.0
    unreachable_after: float = 10.0
    remove_after: float = 30.0
    poll_interval: float = 0.25
    rescue_after: float = 5.0
    max_takeovers: int = 5
    continuation: bool = True

    @property
    def overdue_after(self) -> float:
        """The age at which a heartbeat has clearly been missed."""
        return self.heartbeat_interval * 1.25

    @classmethod
    def load(cls, lookup: Callable[[str], Any], *, has_broker: bool) -> "Settings":
        """Build the settings from `lookup`, which gives None for a name that is not set."""
        names = [
            item.name for item in fields(cls) if item.name not in ("has_broker", "prefetch_multiplier", "timezone")
        ]
        given = {name: value for name in names if (value := lookup(f"batch_{name}")) is not None}
        if has_broker and "database_url" not in given:
            raise ConfigurationError(
                "batch_database_url is not set. Workers on a broker must share one database: set "
                "app.conf.batch_database_url or BATCH_DATABASE_URL, for example to postgresql+psycopg://host/name."
            )
        given.setdefault("database_url", f"sqlite:///{DEFAULT_FILE}")
        mode = given.setdefault("mode", BROKER if has_broker else DATABASE)
        if mode not in (BROKER, DATABASE):
            raise ConfigurationError(f"batch_mode must be 'broker' or 'database', but is {mode!r}.")
        if mode == BROKER and not has_broker:
            raise ConfigurationError(
                "batch_mode is 'broker', but batch:// is not a broker. Set a broker URL, or batch_mode to 'database'."
            )
        for item in fields(cls):
            if item.type is float and item.name in given:
                given[item.name] = seconds(given[item.name], f"batch_{item.name}", ConfigurationError)
            elif item.type is bool and item.name in given:
                given[item.name] = _boolean(given[item.name], f"batch_{item.name}")
        takeovers = given.get("max_takeovers", cls.max_takeovers)
        if not str(takeovers).isdecimal():
            raise ConfigurationError(f"batch_max_takeovers must be a whole number from 0, but is {takeovers!r}.")
        given.update(max_takeovers=int(takeovers), has_broker=has_broker)
        settings = cls(**given)
        if not 2 * settings.heartbeat_interval <= settings.unreachable_after <= settings.remove_after:
            raise ConfigurationError(
                f"batch_unreachable_after ({settings.unreachable_after:g}) must be at least twice "
                f"batch_heartbeat_interval ({settings.heartbeat_interval:g}) and at most batch_remove_after "
                f"({settings.remove_after:g}), or one late heartbeat would evict a healthy worker."
            )
        return settings
