"""The options that hosts put in their URLs for other languages' clients, such as Prisma, Rails and JDBC."""

import sqlalchemy as sa

from batch_celery.errors import ConfigurationError

# They steer another client's pool. We have our own, and we detect a pooler.
_FOR_OTHER_POOLS = (
    *("pgbouncer", "supa", "pool", "pool_timeout", "connection_limit", "statement_cache_size"),
    *("reconnect", "autoreconnect"),
)
YES, NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off")


class Options:
    """A URL's query, from which options are taken whatever their case, and with or without - and _ in their names."""

    def __init__(self, url: sa.URL, setting: str) -> None:
        self._url, self._setting = url, setting
        self.query = dict(url.query)
        for name in _FOR_OTHER_POOLS:
            self.take(name)

    def take(self, name: str) -> list[str]:
        """Remove an option, and return its values."""
        keys = [key for key in self.query if _plain(key) == _plain(name)]
        found = [self.query.pop(key) for key in keys]
        return [value for each in found for value in ([each] if isinstance(each, str) else each)]

    def translate(self, name: str, meanings: dict[str, str]) -> list[str]:
        """Remove an option, and return what its values mean. An unknown one is refused, since it may ask for TLS."""
        by_plain_value = {_plain(value): meaning for value, meaning in meanings.items()}
        values = self.take(name)
        for value in values:
            if _plain(value) not in by_plain_value:
                raise ConfigurationError(
                    f"{self._setting} has {name}={value}, which is not understood. Use one of {', '.join(meanings)}."
                )
        return [by_plain_value[_plain(value)] for value in values]

    def url(self) -> sa.URL:
        return self._url.set(query=self.query)


def _plain(text: str) -> str:
    return text.lower().replace("-", "").replace("_", "").replace(" ", "")
