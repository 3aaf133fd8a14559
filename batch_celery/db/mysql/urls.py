"""Giving the options of a MySQL URL one spelling, whichever driver it names."""

import sqlalchemy as sa

from batch_celery.db.mysql.tls import DISABLED, MODES, PREFERRED, REQUIRED, VERIFY_CA, VERIFY_IDENTITY
from batch_celery.db.url_options import NO, YES, Options

_SWITCH = dict.fromkeys(YES, REQUIRED) | dict.fromkeys(NO, DISABLED)
_LIBPQ_MODES = {"disable": DISABLED, "prefer": PREFERRED, "require": REQUIRED, "verify-full": VERIFY_IDENTITY}
_TLS_OPTIONS = {
    "ssl-mode": {mode: mode for mode in MODES} | _LIBPQ_MODES,
    "ssl": _SWITCH | {'{"rejectUnauthorized":true}': VERIFY_IDENTITY, '{"rejectUnauthorized":false}': REQUIRED},
    "useSSL": _SWITCH,
    "requireSSL": _SWITCH | dict.fromkeys(NO, ""),
    "verifyServerCertificate": dict.fromkeys(YES, VERIFY_CA) | dict.fromkeys(NO, ""),
    "tls": _SWITCH | dict.fromkeys(YES, VERIFY_IDENTITY) | {"skip-verify": REQUIRED, "preferred": PREFERRED},
    "sslaccept": {"strict": VERIFY_IDENTITY, "accept_invalid_certs": REQUIRED},
}
_SPELLINGS = {"ssl_ca": "ssl_ca", "ssl_cert": "ssl_cert", "ssl_key": "ssl_key", "encoding": "charset"}
_PYMYSQL_SWITCHES = {"ssl_disabled": DISABLED, "ssl_verify_cert": VERIFY_CA, "ssl_verify_identity": VERIFY_IDENTITY}


def normalize(url: sa.URL, setting: str) -> sa.URL:
    options = Options(url, setting)
    modes = [mode for name, meanings in _TLS_OPTIONS.items() for mode in options.translate(name, meanings)]
    for name, mode in _PYMYSQL_SWITCHES.items():
        modes += options.translate(name, dict.fromkeys(YES, mode) | dict.fromkeys(NO, ""))
    if any(modes):
        options.query["ssl_mode"] = max(filter(None, modes), key=MODES.index)
    for name, ours in _SPELLINGS.items():
        for value in options.take(name):
            options.query.setdefault(ours, value)
    # Plain SQLAlchemy must be able to open a local database by this URL, and PyMySQL has no ssl_mode.
    if options.query.get("ssl_mode") == DISABLED and url.get_driver_name() == "pymysql":
        del options.query["ssl_mode"]
        options.query["ssl_disabled"] = "true"
    return options.url()
