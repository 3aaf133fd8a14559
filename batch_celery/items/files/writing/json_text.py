"""Values as JSON, for a line of a file or for a cell."""

from pydantic_core import PydanticSerializationError, to_json

from batch_celery.errors import StepError
from batch_celery.items.mappings import as_mappings


def json_bytes(value: object) -> bytes:
    try:
        return to_json(value, by_alias=False, bytes_mode="base64", inf_nan_mode="strings", fallback=_mapping)
    except PydanticSerializationError as error:
        raise ValueError(f"{value!r:.80} cannot be written as JSON: {error}") from None


def _mapping(value: object) -> object:
    try:
        return as_mappings([value])[0]
    except StepError:
        raise ValueError(f"{value!r:.80} cannot be written as JSON. Convert it in the processor.") from None
