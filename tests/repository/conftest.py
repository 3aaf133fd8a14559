import pytest


@pytest.fixture(params=["postgresql", "pgbouncer", "mysql"])
def server_url(request):
    """An empty database on each kind of server."""
    url = request.getfixturevalue("mysql_url" if request.param == "mysql" else "postgres_url")
    return request.getfixturevalue("pgbouncer").url_for(url) if request.param == "pgbouncer" else url
