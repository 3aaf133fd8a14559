"""What a statement may do to its session, judged by its text. A statement that is not understood may do anything."""

import re
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from batch_celery.db.sql_text import Syntax


class ChangeScope(IntEnum):
    """For how long a change to the session lasts."""

    NOTHING = 0
    TRANSACTION = 1
    SESSION = 2


class Effect(NamedTuple):
    lasts: ChangeScope
    calls: frozenset[str] = frozenset()
    """The words that are followed by a bracket. Some may be stored routines, which can do anything."""
    read_only: bool = False
    """It asks for a read-only transaction or session."""
    is_setting: bool = False
    """It only changes settings of the session, so running it again in another one does no harm."""


# These lists hold the words of all databases together. A statement of another database fails whatever we make of it.
_QUERY = "select|insert|update|delete|with|merge|replace|values|table|copy|explain|load (?:data|xml)"
_OTHER = (
    "show|describe|savepoint|release|rollback|begin(?! not)|start|commit|end|abort|create|alter|drop|rename|truncate|"
    "analyze|optimize|vacuum|refresh|reindex|cluster|comment|grant|revoke|notify|fetch|close|set constraints|"
    r"pragma [\w.\"]*(?:_x?info|_list|_check)|pragma defer_foreign_keys|pragma [\w.\"]+ ?$"
)
_IS_QUERY = re.compile(rf"[ (]*(?:set statement .*? for )?(?:{_QUERY})\b")
_IS_OTHER = re.compile(rf" ?(?:(?:{_OTHER})(?!\w)|$)")
_IS_LOCAL = re.compile(r" ?(?:set local|set transaction|lock)\b")
_CHANGES_SESSION = re.compile(
    r"(?:create|into|replace|global|local) temp(?:orary)? |pg_temp\b|^ ?create [\w ]*\btemp\.|"
    r"(?:set_config|pg_(?:try_)?advisory_lock(?:_shared)?|get_lock|setseed|dblink_connect)\"? ?\(|"
    r"@[\w$.`]* ?:=|into ?@|/\*m?!|update (?:pg_catalog\.)?pg_settings"
)
_IS_SETTING = re.compile(
    r" ?(?:set (?!local|transaction|constraints|statement|password|default|global|@@global)|use |reset |attach |"
    r"pragma \w+ ?=|select (?:pg_catalog\.)?set_config ?\(|$)"
)
_CALL = re.compile(r"(?<![\w$])([\w$]++)[\"`]? ?\(")
_READ_ONLY = re.compile(r"read[ _]only", re.I)
_LONG = 10_000


def effect_of(statement: str, syntax: Syntax) -> Effect:
    return (_of_short if len(statement) < _LONG else _of_long)(statement, syntax)


def _effect_of(statement: str, syntax: Syntax) -> Effect:
    code = " ".join(syntax.literals.sub(r" \1", statement).lower().split()).replace(". ", ".")
    lasts, calls = ChangeScope.NOTHING, set[str]()
    parts = code.split(";")
    for part in parts:
        if _CHANGES_SESSION.search(part):
            lasts = ChangeScope.SESSION
        elif _IS_QUERY.match(part):
            calls.update(_CALL.findall(part))
        elif syntax.has_local_settings and _IS_LOCAL.match(part):
            lasts = max(lasts, ChangeScope.TRANSACTION)
        elif not _IS_OTHER.match(part):
            lasts = ChangeScope.SESSION
    is_setting = lasts is ChangeScope.SESSION and all(map(_IS_SETTING.match, parts))
    return Effect(lasts, frozenset(calls), bool(lasts and _READ_ONLY.search(statement)), is_setting)


_of_short = lru_cache(maxsize=512)(_effect_of)
_of_long = lru_cache(maxsize=8)(_effect_of)
