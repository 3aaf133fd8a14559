"""Limits on the paths and URLs that whoever launches a job can choose."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote

from batch_celery.errors import InputError
from batch_celery.items.files.storage.settings import Storage
from batch_celery.items.files.storage.stores import BUCKET_PROTOCOLS
from batch_celery.model.context import StepContext
from batch_celery.model.paths import is_url, url_problem
from batch_celery.model.urls import Url


def check_path(path: str, storage: Storage, ctx: StepContext) -> None:
    if storage.within is not None:
        _check_within(path, storage.within)
    if not is_url(path):
        if (start := re.match(r"\w\w+:/", path)) and not os.path.lexists(start[0]):
            raise InputError(f"A URL that begins with {start[0]}/ was made a Path, and Path drops a slash. Use a str.")
        return
    url = Url.parse(path)
    # The job's code may have added to the parameter, as in f"{ctx.params.folder}/*.csv".
    if not (given := [text for text in _texts(ctx.params) if is_url(text) and path.startswith(text.rstrip("/"))]):
        return
    # A launch refuses this only where it knows that the parameter names a file.
    if problem := url_problem(given):
        raise InputError(f"A job parameter {problem}.")
    # A stranger's host could lie inside the network, or collect the `storage_options`.
    if storage.within is None and (url.protocol not in BUCKET_PROTOCOLS or url.user):
        raise InputError(
            f"{url} comes from a job parameter, so whoever launches the job would choose the host that workers call. "
            f"Give the reader or writer the URLs that it may use, as in within='{url.root}/'."
        )


def _check_within(path: str, within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> None:
    allowed = [os.fspath(each) for each in ([within] if isinstance(within, str | os.PathLike) else within)]
    place = _place(path)
    climbs = is_url(path) and ".." in unquote(place).replace("\\", "/").split("/")
    if climbs or not any(is_url(each) == is_url(path) and _is_under(place, _place(each)) for each in allowed):
        raise InputError(f"{place} is not within {', '.join(map(_place, allowed))}. Give a file from there.")


def _place(path: str) -> str:
    return str(Url.parse(path)) if is_url(path) else os.path.realpath(path)


def _is_under(place: str, folder: str) -> bool:
    return f"{place}/".startswith(folder if folder.endswith("/") else f"{folder}/")


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
    else:
        yield str(value).strip()
