"""Putting the options of a MySQL URL in its driver's words."""

import sqlalchemy as sa

from batch_celery.db.mysql import tls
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
    "ssl_disabled": dict.fromkeys(YES, DISABLED) | dict.fromkeys(NO, ""),
    "ssl_verify_cert": dict.fromkeys(YES, VERIFY_CA) | dict.fromkeys(NO, REQUIRED),
    "ssl_verify_identity": dict.fromkeys(YES, VERIFY_IDENTITY) | dict.fromkeys(NO, REQUIRED),
}
_SPELLINGS = {"ssl_ca": "ssl_ca", "ssl_cert": "ssl_cert", "ssl_key": "ssl_key", "encoding": "charset"}


def normalize(url: sa.URL, setting: str) -> sa.URL:
    options = Options(url, setting)
    modes = [mode for name, meanings in _TLS_OPTIONS.items() for mode in options.translate(name, meanings)]
    # mysqlclient ignores this option. PyMySQL reads it only if there is no mode, where "false" must still reach it.
    if str(options.query.get("ssl_check_hostname")).lower() in YES:
        modes += options.translate("ssl_check_hostname", dict.fromkeys(YES, VERIFY_IDENTITY))
    if mode := max(filter(None, modes), key=MODES.index, default=None):
        # Plain SQLAlchemy must be able to open the URL too, and PyMySQL has no ssl_mode.
        spelling = tls.IN_PYMYSQL if url.drivername.endswith("+pymysql") else {}
        options.query.update([spelling.get(mode, ("ssl_mode", mode))])
    for name, ours in _SPELLINGS.items():
        for value in options.take(name):
            options.query.setdefault(ours, value)
    return options.url()
