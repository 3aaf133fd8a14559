"""Session variables on MySQL."""

import re
from collections.abc import Mapping

import sqlalchemy as sa

from batch_celery.db.drivers.setting_log import Setting

LOCK_WAIT = 3600
"""Seconds to wait for a row lock. The default of 50 could run out before a frozen owner is evicted."""

_ASSIGNED = re.compile(r"(?:^\s*SET|,)\s*(@?[\w$.@]+)\s*:?=", re.I)


def set_session(values: Mapping[str, object]) -> str:
    return "SET " + ", ".join(f"SESSION {name} = {value}" for name, value in values.items())


def with_values(connection: sa.Connection, setting: Setting) -> list[Setting]:
    """Set each user variable to its present value. The statement is kept as well if it sets anything else."""
    names = _ASSIGNED.findall(setting[0])
    user_variables = [name for name in names if name.startswith("@") and not name.startswith("@@")]
    fixed = [] if user_variables and user_variables == names else [setting]
    for name in user_variables:
        fixed.append([f"SET {name} = %s", [connection.exec_driver_sql(f"SELECT {name} LIMIT 1").scalar()]])
    return fixed
