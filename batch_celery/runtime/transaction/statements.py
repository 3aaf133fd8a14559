"""Whether a statement of the app's ORM writes, judged by its text."""

import re
from functools import lru_cache
from typing import Any

from batch_celery.db.drivers.effects import effect_of
from batch_celery.db.sql_text import BLANK, FLAGS, STANDARD, starting_with

_QUERY = re.compile(rf"{BLANK}[\s(]*(?:SELECT|WITH)\b", FLAGS)
_LOCKS_OR_WRITES = re.compile(
    r"\b(?:UPDATE|SHARE|INTO|DELETE)\b|\b(?:pg_\w*advisory\w*|pg_notify|lo_\w+)\s*\(|;\s*\S", FLAGS
)
_WRITES = starting_with(
    r"INSERT|UPDATE|DELETE|MERGE|REPLACE|TRUNCATE|CREATE|ALTER|DROP|CALL|LOAD|COPY\s+[^(\s].*?\bFROM"
)
_WRITES_AFTER_WITH = re.compile(r"\s*WITH\b.*\b(?:INSERT\s+INTO|DELETE\s+FROM|MERGE\s+INTO|UPDATE\b.*\bSET)\b", FLAGS)
_TEMPORARY = starting_with(r"CREATE\s+TEMP(?:ORARY)?")
_SAVEPOINTS = starting_with("SAVEPOINT|RELEASE|ROLLBACK")


def text_of(sql: Any, driver: Any) -> str:
    """PostgreSQL's drivers also take bytes, and statements that are composed of parts."""
    if isinstance(sql, str):
        return sql
    return sql.decode(errors="replace") if isinstance(sql, bytes) else str(sql.as_string(driver))


def only_reads(statement: str, driver: Any) -> bool:
    """Whether it surely leaves nothing behind, neither a change nor a lock."""
    if not _is_plain_query(statement):
        return False
    effect = effect_of(statement, driver.syntax)
    return not effect.lasts and not (effect.calls and driver.routines.include_any(effect.calls, driver))


def writes(statement: str) -> bool:
    """Whether it surely changes the database."""
    if _WRITES.match(statement):
        return not _TEMPORARY.match(statement)
    return bool(_WRITES_AFTER_WITH.match(STANDARD.literals.sub(" ", statement)))


def is_about_savepoint(statement: str) -> bool:
    return bool(_SAVEPOINTS.match(statement))


@lru_cache(128)
def _is_plain_query(statement: str) -> bool:
    return bool(_QUERY.match(statement)) and not _LOCKS_OR_WRITES.search(STANDARD.literals.sub(" ", statement))
