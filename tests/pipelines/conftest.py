import pytest

from tests.pipelines.night import Night


@pytest.fixture
def night(sqlite_batch):
    return Night(sqlite_batch)


@pytest.fixture
def any_night(batch):
    """The same on each database."""
    return Night(batch)
