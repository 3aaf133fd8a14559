"""MySQL's `ssl_mode`, for both drivers."""

import ssl
from typing import Any

MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
"""From the weakest to the strongest."""
DISABLED, PREFERRED, REQUIRED, VERIFY_CA, VERIFY_IDENTITY = MODES


def is_required(arguments: dict[str, Any]) -> bool:
    mode = arguments.get("ssl_mode")
    if mode is None:
        return bool(arguments.get("ssl")) and not arguments.get("ssl_disabled")
    return mode not in (DISABLED, PREFERRED)


def for_mysqlclient(arguments: dict[str, Any]) -> dict[str, Any]:
    # With a CA and no mode, the library verifies the certificate. REQUIRED would stop that.
    if is_required(arguments) and not _has_authority(arguments.get("ssl", {})):
        return {"ssl_mode": REQUIRED} | arguments
    return arguments


def for_pymysql(arguments: dict[str, Any]) -> dict[str, Any]:
    rest = {name: value for name, value in arguments.items() if name != "ssl_mode"}
    if "ssl_mode" not in arguments or not is_required(arguments):
        return rest
    mode, files = arguments["ssl_mode"], arguments.get("ssl", {})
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


def _has_authority(files: dict[str, Any]) -> bool:
    return "ca" in files or "capath" in files
