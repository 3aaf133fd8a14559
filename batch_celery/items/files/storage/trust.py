"""Limits on the paths and URLs that whoever launches a job can choose."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import unquote

from batch_celery.errors import InputError
from batch_celery.model.context import StepContext
from batch_celery.model.paths import is_url
from batch_celery.model.urls import Url

# With these, the worker's settings say which server is asked. With the others, the URL does.
_BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")


def check_chosen_url(text: str, ctx: StepContext, remedy: str) -> None:
    """Refuse a parameter that names a host. It could reach inside the network, or collect the `storage_options`."""
    url = Url.parse(text)
    if not (url.protocol in _BUCKET_PROTOCOLS and not url.user) and text in _texts(ctx.params):
        raise InputError(
            f"{url} comes from a job parameter, so whoever launches the job would choose the host that workers "
            f"call. {remedy}, such as '{url.root}/'."
        )


def check_within(path: str, within: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None) -> None:
    if within is None:
        return
    allowed = list(map(os.fspath, [within] if isinstance(within, str | os.PathLike) else within))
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
        yield str(value)
