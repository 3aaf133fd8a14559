"""What an action asks before it acts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from batch_celery.queries.history_entries import HistoryEntry

Values = Mapping[str, str]
"""What was entered, by the field's name. A ticked checkbox gives "true", and an empty field gives ""."""


@dataclass(frozen=True)
class Field:
    name: str
    label: str
    kind: Literal["text", "textarea", "password", "date", "datetime-local", "number", "checkbox", "select"] = "text"
    value: str = ""
    help: str = ""
    required: bool = False
    choices: Sequence[str] = ()
    """For a select. Any other value is refused."""


@dataclass(frozen=True)
class Form:
    title: str
    button: str
    back: str
    """The address of the page about the thing that is acted on."""
    explanation: Sequence[str] = ()
    """Paragraphs that say what will happen."""
    facts: Sequence[tuple[str, str]] = ()
    """Labels and values that are shown, and cannot be changed."""
    warning: str = ""
    """What cannot be undone. The operator must tick a box under it."""
    fields: Sequence[Field] = ()
    history: Sequence[HistoryEntry] = ()
    """That of the thing acted on, oldest first. The form is stale once there is a later entry."""
    state: str = ""
    """Anything else whose change makes the form stale, such as the state of a member."""


class Invalid(Exception):
    """Nothing was done, and the form is shown again. `errors` are by the field's name, with "" for the whole form."""

    def __init__(self, errors: Mapping[str, str]) -> None:
        super().__init__(" ".join(errors.values()))
        self.errors = errors
