"""Paths as the values of parameters."""

import fnmatch
import glob
import os
import re
from pathlib import Path, PurePath
from typing import Any

from batch_celery.model.text import hide_numeric_passwords
from batch_celery.model.urls import Url


def is_url(path: str) -> bool:
    """Chained URLs, as in `simplecache::s3://`, count too, so that they can be refused by name."""
    return re.match(r"[A-Za-z][\w+.:-]*://", path) is not None


def is_paths(value: object) -> bool:
    paths = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(path, str | PurePath) and path != "" and "\0" not in str(path) for path in paths)


def url_problem(value: Any) -> str | None:
    """Why this path, or one in this list, cannot be stored as a parameter."""
    for path in value if isinstance(value, list | tuple) else [value]:
        if isinstance(path, PurePath) and re.match(r"\w\w+:/", str(path)) and not os.path.lexists(path):
            return "is a URL, but its type is Path, which drops a slash. Declare it as str"
        if isinstance(path, str) and is_url(path) and (url := Url.parse(hide_numeric_passwords(path))).secrets:
            return (
                f"names {url} with a password or a query, and parameters are stored and shown. Leave that out, and "
                "use storage_options=, or a function of ctx that adds it"
            )
    return None


def absolute(value: Any) -> Any:
    """A path, a pattern or a list of those, as seen from this process's folder."""
    if isinstance(value, list | tuple):
        return [absolute(each) for each in value]
    if isinstance(value, PurePath):
        return Path(absolute(str(value)))
    if is_url(value):
        return value
    path = os.path.expanduser(value)
    is_pattern = ("*" in path or "?" in path) and not os.path.exists(path)
    return os.path.normpath(os.path.join(glob.escape(os.getcwd()), path)) if is_pattern else os.path.abspath(path)


def would_match(pattern: str, path: str) -> bool:
    if "**" not in pattern and pattern.count(os.sep) != path.count(os.sep):
        return False
    pattern = pattern.replace(f"**{os.sep}", "*")
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, pattern.replace("[", "[[]"))
