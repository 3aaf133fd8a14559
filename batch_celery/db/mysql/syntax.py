"""How MySQL's SQL differs from the standard, as far as the scanners of statements are concerned."""

import re

from batch_celery.db import sql_text

_DOUBLE_QUOTED_STRING = r'"(?:[^"\\]|\\.)*+"'
# The server runs what is inside /*! ... */ and /*M! ... */, so those are not comments.
_COMMENT = r"(?:--\s|#)[^\n]*|/\*(?!M?!).*?\*/"
_COMMITS_IMPLICITLY = (
    r"BEGIN(?!\s+NOT)|(?:CREATE|DROP)(?!\s+(?:OR\s+REPLACE\s+)?TEMPORARY)|ALTER|RENAME|TRUNCATE|LOCK|GRANT"
)

SYNTAX = sql_text.Syntax(
    literals=re.compile(rf"(`[^`]*`)|{sql_text.ESCAPED_STRING}|{_DOUBLE_QUOTED_STRING}|{_COMMENT}", re.DOTALL),
    ends_transaction=sql_text.starting_with(f"{sql_text.ENDS_TRANSACTION}|{_COMMITS_IMPLICITLY}"),
    has_local_settings=False,
)
