"""Parameters as people type them: KEY=VALUE for text, and KEY:=JSON for anything else."""

import json
from collections.abc import Sequence
from typing import Any

from batch_celery.errors import InvalidParameters
from batch_celery.model.text import redact


def parse_params(words: Sequence[str]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for word in words:
        key, equals, value = word.partition("=")
        name = key.removesuffix(":")
        if not equals or not name:
            raise InvalidParameters(
                f"{redact(word)!r:.200} is not a parameter. Write KEY=VALUE, and quote a value that has spaces."
            )
        if name in params:
            raise InvalidParameters(f"The parameter {name!r} is given twice. Keep one.")
        try:
            params[name] = value if name == key else json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InvalidParameters(f"The value of {name!r} is not JSON: {error}. For text, write {name}=...") from None
    return params
