"""Exceptions in a form that is safe to give to loggers and error trackers."""

import logging
import pickle
import traceback
from typing import Any

from batch_celery.errors import StepFailed
from batch_celery.model import limits
from batch_celery.model.results import describe, message_of
from batch_celery.model.text import redact, storable

_MAX_DEPTH = 50
_HOLD_PASSWORDS = {"batch_celery", "sqlalchemy", "psycopg", "psycopg2", "pymysql", "MySQLdb"}


def shown(error: BaseException) -> BaseException:
    """`error` itself if that is safe, or else a stand-in with its class, attributes, traceback and causes.

    It is not safe if it or one of its causes shows a password, or has text that a log cannot take. Nor is it if it
    cannot be pickled, since Celery would then replace it with an exception of another class.
    """
    clear_own_frames(error)
    try:
        if _can_be_pickled(error) and not any(
            _shows_password(each) or _breaks_logs(each) for each in _with_causes(error)
        ):
            return error
        return _stand_in(error, {})
    except Exception:  # The class cannot be subclassed, or its own code has raised.
        return StepFailed(describe(error)).with_traceback(error.__traceback__)


def hide_passwords(record: logging.LogRecord) -> bool:
    """A logging filter. It puts `shown` of the record's exception in its place."""
    if record.exc_info and (error := record.exc_info[1]) is not None:
        error = shown(error)
        record.exc_info = (type(error), error, error.__traceback__)
        # A traceback quotes lines of source code, and one of those may hold a password too.
        text = "".join(traceback.format_exception(error)).rstrip()
        if (hidden := redact(text)) != text:
            record.exc_text = hidden
    return True


def clear_own_frames(error: BaseException) -> None:
    """Error trackers send the local variables of each frame. Ours and the drivers' hold database passwords."""
    for link in _with_causes(error):
        entry = link.__traceback__
        while entry is not None:
            if str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0] in _HOLD_PASSWORDS:
                try:
                    entry.tb_frame.clear()
                except RuntimeError:  # This frame caught the error and is still running, so leave it out instead.
                    if entry is link.__traceback__:
                        link.with_traceback(entry.tb_next)
            entry = entry.tb_next


def _with_causes(error: BaseException) -> list[BaseException]:
    """All that can be reached from `error`, including a suppressed context and the members of a group."""
    found: dict[int, BaseException] = {}
    todo: list[BaseException | None] = [error]
    while todo:
        if (link := todo.pop()) is not None and id(link) not in found:
            found[id(link)] = link
            todo += [link.__cause__, link.__context__]
            todo += link.exceptions if isinstance(link, BaseExceptionGroup) else ()
    return list(found.values())


def _can_be_pickled(error: BaseException) -> bool:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return False
    return True


def _shows_password(error: BaseException) -> bool:
    # Sentry shows `message` or `detail` in the place of `str(error)`, if there is one.
    parts = [error, repr(error), *(getattr(error, name, "") for name in ("message", "detail", "__notes__"))]
    return any(redact(text) != text for text in map(str, parts))


def _breaks_logs(error: BaseException) -> bool:
    """Whether its text is huge, or has a NUL or a lone surrogate, which a log file cannot encode."""
    return storable(text := str(error), limits.ERROR_CHARACTERS) != text


def _stand_in(error: BaseException, made: dict[int, BaseException], depth: int = 0) -> BaseException:
    if id(error) in made:
        return made[id(error)]
    kind, message = type(error), message_of(error)
    attributes = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__setattr__": BaseException.__setattr__,
        "__str__": lambda _: message,
        "__repr__": lambda _: f"{kind.__name__}({message!r})",
        "__reduce__": lambda _: (StepFailed, (f"{kind.__name__}: {message}",)),
        **{name: message for name in ("message", "detail") if hasattr(error, name)},
    }
    subclass: Any = type(kind.__name__, (kind,), attributes)
    # The class's own `__new__` and `__init__` may need arguments that are not known here.
    stand_in: BaseException
    if isinstance(error, BaseExceptionGroup):
        members = [_stand_in(each, made, depth + 1) for each in error.exceptions]
        stand_in = BaseExceptionGroup.__new__(subclass, redact(error.message), members)
    else:
        builtin: Any = next(base for base in kind.__mro__ if _is_builtin_error(base))
        stand_in = builtin.__new__(subclass)
        stand_in.args = (message,)
    made[id(error)] = stand_in
    vars(stand_in).update(
        (name, value) for name, value in vars(error).items() if name not in attributes and name != "__notes__"
    )
    if isinstance(stand_in, OSError) and isinstance(error, OSError):
        stand_in.errno = error.errno
    if depth < _MAX_DEPTH:
        for name in ("__cause__", "__context__"):
            if (link := getattr(error, name)) is not None:
                setattr(stand_in, name, _stand_in(link, made, depth + 1))
    stand_in.__suppress_context__ = error.__suppress_context__
    return stand_in.with_traceback(error.__traceback__)


def _is_builtin_error(kind: type) -> bool:
    return kind.__module__ == "builtins" and issubclass(kind, BaseException)
