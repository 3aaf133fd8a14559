import pytest


@pytest.fixture(autouse=True)
def no_tables(first_use):
    """These tests are about the database itself, so each makes its tables as a user's first launch does."""


@pytest.fixture(params=["postgresql", "pgbouncer", "mysql"])
def server_url(request):
    """An empty database on each kind of server."""
    url = request.getfixturevalue("mysql_url" if request.param == "mysql" else "postgres_url")
    return request.getfixturevalue("pgbouncer").url_for(url) if request.param == "pgbouncer" else url
