"""Putting the options of a PostgreSQL URL in libpq's words."""

import sqlalchemy as sa

from batch_celery.db.url_options import NO, YES, Options

_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
"""From the weakest to the strongest."""


def normalize(url: sa.URL, setting: str) -> sa.URL:
    options = Options(url, setting)
    modes = [
        *options.translate("sslmode", {mode: mode for mode in _MODES} | {"no-verify": "require"}),
        *options.translate("ssl", dict.fromkeys((*YES, "require"), "require") | dict.fromkeys(NO, "disable")),
        *options.translate("sslaccept", {"strict": "verify-full", "accept_invalid_certs": "require"}),
    ]
    if modes:
        options.query["sslmode"] = max(modes, key=_MODES.index)
    for schema in options.take("schema"):
        if schema != "public":
            name = schema.replace('"', '""').replace("\\", "\\\\").replace(" ", "\\ ")
            options.query["options"] = f'{options.query.get("options", "")} -c search_path="{name}"'.lstrip()
    return options.url()
