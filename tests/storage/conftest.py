"""Places for files: a folder, fsspec's memory, and servers on loopback."""

import os
import uuid
from unittest import mock

import fsspec
import pytest

from batch_celery.items.files.storage import stores
from tests.support.servers.storage import AWS_ENVIRONMENT, S3, Sftp


class Folder:
    """A folder or a URL, with the options that a reader or a writer needs for it."""

    def __init__(self, url, storage_options=None, **only_ours):
        self.url = url
        self.options = {"storage_options": storage_options | only_ours} if storage_options else {}
        self.files, self.path = fsspec.url_to_fs(url, **storage_options or {})

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def put(self, name, content):
        if "/" in name and not self.url.startswith("s3:"):
            self.files.makedirs(f"{self.path}/{name}".rpartition("/")[0], exist_ok=True)
        self.files.pipe_file(f"{self.path}/{name}", content.encode() if isinstance(content, str) else content)
        return self / name

    def contents(self):
        """All that is there, hidden or not. A folder counts as None."""
        self.files.invalidate_cache()
        found = self.files.find(self.path, withdirs=True, detail=True)
        return {
            name.removeprefix(f"{self.path}/"): self.files.cat_file(name) if info["type"] == "file" else None
            for name, info in found.items()
            if name.rstrip("/") != self.path
        }


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(stores, "PAUSES", (0, 0))


@pytest.fixture(scope="session")
def s3():
    with mock.patch.dict(os.environ, AWS_ENVIRONMENT), S3() as server:
        yield server


@pytest.fixture(scope="session")
def sftp():
    with Sftp() as server:
        yield server


@pytest.fixture
def folder(request, tmp_path):
    """In memory, unless it is parametrised with "disk", "s3" or "sftp"."""
    kind, name = getattr(request, "param", "memory"), uuid.uuid4().hex[:8]
    if kind == "disk":
        (tmp_path / name).mkdir()
        yield Folder(str(tmp_path / name))
    elif kind == "s3":
        server = request.getfixturevalue("s3")
        yield Folder(server.create_bucket(), server.options)
    elif kind == "sftp":
        server = request.getfixturevalue("sftp")
        (server.root / name).mkdir()
        yield Folder(f"{server.url}/{name}", server.options, known_hosts=server.known_hosts)
    else:
        yield (memory := Folder(f"memory://{name}"))
        if memory.files.exists(memory.path):
            memory.files.rm(memory.path, recursive=True)
