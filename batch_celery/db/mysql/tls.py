"""MySQL's `ssl_mode`, for both drivers."""

import ssl
from typing import Any

MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
"""From the weakest to the strongest."""
DISABLED, PREFERRED, REQUIRED, VERIFY_CA, VERIFY_IDENTITY = MODES
IN_PYMYSQL = {
    DISABLED: ("ssl_disabled", "true"),
    REQUIRED: ("ssl_verify_cert", "false"),
    VERIFY_CA: ("ssl_verify_cert", "true"),
    VERIFY_IDENTITY: ("ssl_verify_identity", "true"),
}
"""The option that stands for each mode in PyMySQL's URLs."""


def with_mode(arguments: dict[str, Any]) -> dict[str, Any]:
    """The connection arguments, with `ssl_mode` in place of PyMySQL's options."""
    for mode, (name, value) in IN_PYMYSQL.items():
        if arguments.get(name) == value:
            return _without(arguments, name) | {"ssl_mode": mode}
    return arguments


def is_required(arguments: dict[str, Any]) -> bool:
    mode = arguments.get("ssl_mode")
    return bool(arguments.get("ssl")) if mode is None else mode not in (DISABLED, PREFERRED)


def for_mysqlclient(arguments: dict[str, Any]) -> dict[str, Any]:
    # With a CA and no mode, the library verifies the certificate. REQUIRED would stop that.
    if is_required(arguments) and not _has_authority(arguments.get("ssl", {})):
        return {"ssl_mode": REQUIRED} | arguments
    return arguments


def for_pymysql(arguments: dict[str, Any]) -> dict[str, Any]:
    rest, mode, files = _without(arguments, "ssl_mode"), arguments.get("ssl_mode"), arguments.get("ssl", {})
    if mode is None:
        return rest
    if not is_required(arguments):
        return rest | {"ssl_disabled": True}
    # PyMySQL's own context checks no host name against the system's authorities.
    context = ssl.create_default_context(cafile=files.get("ca"), capath=files.get("capath"))
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The certificates that MySQL generates fail this check.
    context.check_hostname = mode == VERIFY_IDENTITY
    if mode == REQUIRED and not _has_authority(files):
        context.verify_mode = ssl.CERT_NONE
    if "cert" in files:
        context.load_cert_chain(files["cert"], files.get("key"), rest.pop("ssl_key_password", None))
    if "cipher" in files:
        context.set_ciphers(files["cipher"])
    return rest | {"ssl": context}


def _without(arguments: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key != name}


def _has_authority(files: dict[str, Any]) -> bool:
    return "ca" in files or "capath" in files
