import contextlib

import pytest

from tests.conftest import installed
from tests.flower.support import chromium, flower_thread


@pytest.fixture(autouse=True)
def closed_api(monkeypatch):
    monkeypatch.delenv("FLOWER_UNAUTHENTICATED_API", raising=False)


@pytest.fixture
def open_api(closed_api, monkeypatch):
    """Actions are allowed without a sign-in."""
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")


@pytest.fixture
def serve():
    """`serve(batch, **options)` gives a site, which lasts until the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda batch, **options: stack.enter_context(flower_thread(batch.app, **options))


@pytest.fixture(scope="session")
def browser():
    with installed(chromium) as driver:
        yield driver
