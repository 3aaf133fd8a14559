"""How large stored things may be."""

from batch_celery.errors import BatchError, DefinitionError

NAME_LENGTH = 200
PARAMS_BYTES = 1_000_000
STATE_BYTES = 4_000_000
PARTITION_BYTES = 1_000_000
PLAN_BYTES = 100_000_000
PLAN_PARTITIONS = 1_000_000
ERROR_CHARACTERS = 4_000
TRACEBACK_CHARACTERS = 32_000
RECORD_CHARACTERS = 1_000_000
NO_TIME_LIMIT = 365 * 86_400.0
"""A year, in seconds. A huge limit is Celery's only way to exempt one task from the limits of the app."""


def check_name(name: object, what: str, error: type[BatchError] = DefinitionError) -> str:
    """Accept a name or an exit code that every database stores and compares unchanged."""
    if not isinstance(name, str) or not 0 < len(name) <= NAME_LENGTH or not name.isprintable() or name != name.strip():
        raise error(
            f"{what} must be printable text of 1 to {NAME_LENGTH} characters with no space at either end, "
            f"but is {name!r:.80}."
        )
    return name
