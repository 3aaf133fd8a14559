"""Pieces of regular expressions for looking into SQL without parsing it. Compile them with `FLAGS`."""

import re
from dataclasses import dataclass

FLAGS = re.IGNORECASE | re.DOTALL

COMMENT = r"--[^\n]*|/\*.*?\*/"
BLANK = rf"(?:\s|{COMMENT})*+"
"""Any amount of white space and comments."""

STRING = r"'[^']*'"
"""A standard string. One with a doubled quote in it matches as two strings in a row."""
ESCAPED_STRING = r"'(?:[^'\\]|\\.|'')*+'"
"""A string in which a backslash escapes the next character."""
QUOTED_NAME = r'"[^"]*"'

ENDS_TRANSACTION = (
    r"COMMIT|END|ABORT|ROLLBACK(?!\s+(?:(?:WORK|TRANSACTION)\s+)?TO\b)|START\s+TRANSACTION|PREPARE\s+TRANSACTION"
)
"""The first words of the statements that end a transaction on any database."""


def starting_with(words: str) -> re.Pattern[str]:
    """A pattern that matches a statement if its first words, after any comments, match `words`."""
    return re.compile(rf"{BLANK}(?:{words})\b", FLAGS)


@dataclass(frozen=True, eq=False)
class Syntax:
    """What the scanners of statements need to know about one database's SQL."""

    literals: re.Pattern[str]
    """Matches strings and comments. Group 1 matches a quoted name, so that a quote in a name starts no string."""
    ends_transaction: re.Pattern[str]
    has_local_settings: bool
    """SET LOCAL, SET TRANSACTION and LOCK last only until the transaction ends."""


STANDARD = Syntax(
    literals=re.compile(rf"({QUOTED_NAME})|\bE{ESCAPED_STRING}|{STRING}|{COMMENT}", FLAGS),
    ends_transaction=starting_with(ENDS_TRANSACTION),
    has_local_settings=True,
)
