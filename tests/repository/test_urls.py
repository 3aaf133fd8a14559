"""URLs as hosts hand them out, and the choice of a driver."""

import shutil
import subprocess
import sys

import pytest
import sqlalchemy as sa

from batch_celery import ConfigurationError, RepositoryUnavailable, Tasklet
from batch_celery.db.connections import parse_url
from tests.conftest import installed, open_batch
from tests.support.servers import MariaDB

MODULES = {"psycopg": "psycopg", "psycopg2": "psycopg2", "pymysql": "pymysql", "mysqldb": "MySQLdb"}


def restyled(url, scheme, query=""):
    return f"{scheme}://{url.partition('://')[2].partition('?')[0]}?{query}"


def answer(url, ask, **options):
    with open_batch(url) as batch:
        answers = []
        step = Tasklet("ask", lambda ctx: answers.append(ask(ctx.connection)), **options)
        execution = batch.job("ask", step).run()
        assert execution.status == "COMPLETED", execution.error
        return answers[0]


def hide(monkeypatch, *drivers):
    for driver in drivers:
        monkeypatch.setitem(sys.modules, MODULES[driver], None)


@pytest.mark.parametrize(
    ("database_url", "scheme", "query", "hidden", "driver"),
    [
        ("postgresql", "postgres", "sslmode=disable&pgbouncer=true&connection_limit=1&schema=public", [], "psycopg"),
        ("postgresql", "postgres", "sslmode=prefer&supa=base-pooler.x", ["psycopg"], "psycopg2"),
        ("mysql", "mysql2", "reconnect=true&encoding=utf8mb4&ssl-mode=DISABLED", [], "pymysql"),
        ("mysql", "mariadb", "reconnect=true&ssl_disabled=true", ["pymysql"], "mysqldb"),
    ],
    indirect=["database_url"],
)
def test_a_hosts_url_uses_the_driver_that_is_installed(monkeypatch, database_url, scheme, query, hidden, driver):
    pytest.importorskip(MODULES[driver])
    with monkeypatch.context() as patch:
        hide(patch, *hidden)
        assert answer(restyled(database_url, scheme, query), lambda connection: connection.dialect.driver) == driver


@pytest.mark.parametrize(
    ("database_url", "schemes", "query"),
    [
        ("postgresql", ("postgres", "postgresql+psycopg2"), ""),
        ("mysql", ("mysql2", "mariadb+mysqldb"), "ssl_disabled=true"),
    ],
    indirect=["database_url"],
)
def test_urls_that_differ_only_in_their_scheme_are_one_database(database_url, schemes, query):
    repository, other = (restyled(database_url, scheme, query) for scheme in schemes)

    tables = answer(repository, lambda connection: sa.inspect(connection).get_table_names(), database=other)

    assert "batch_unit" in tables
    assert "batch_checkpoint" not in tables  # Only a step database has that table.


def test_a_missing_driver_is_named(monkeypatch):
    def error_for(scheme):
        with open_batch(f"{scheme}://shop@127.0.0.1:1/shop") as batch, pytest.raises(ConfigurationError) as caught:
            batch.nodes()
        return str(caught.value)

    pytest.importorskip("psycopg2")
    hide(monkeypatch, "psycopg", "pymysql", "mysqldb")
    assert error_for("postgresql+psycopg").endswith(
        "psycopg2 is installed. To use it, start the URL with postgresql://."
    )
    hide(monkeypatch, "psycopg2")
    assert "Install psycopg or psycopg2" in error_for("postgres")
    assert "Install PyMySQL or mysqlclient" in error_for("mysql")


def test_pymysql_may_pose_as_mysqlclient(monkeypatch):
    monkeypatch.setitem(sys.modules, "MySQLdb", pytest.importorskip("pymysql"))

    assert parse_url("mysql+mysqldb://host/shop", "url").drivername == "mysql+pymysql"


@pytest.mark.slow
@pytest.mark.parametrize("driver", MODULES)
def test_a_server_without_tls_is_refused_if_the_url_asks_for_it(request, driver):
    pytest.importorskip(MODULES[driver])
    if driver.startswith("psycopg"):
        url, scheme = request.getfixturevalue("postgres_url"), f"postgresql+{driver}"
        queries = ["sslmode=require", "ssl=true", "sslmode=no-verify", "sslmode=disable&ssl=true"]
    else:
        url, scheme = request.getfixturevalue("mysql_url"), f"mysql+{driver}"
        queries = ["ssl-mode=REQUIRED", "sslaccept=strict", 'ssl={"rejectUnauthorized":true}', "useSSL=true"]
        queries.append("ssl_disabled=true&sslmode=require")

    for query in queries:
        with open_batch(restyled(url, scheme, query)) as batch, pytest.raises(RepositoryUnavailable, match=r"SSL|TLS"):
            batch.nodes()
    with open_batch(restyled(url, scheme, "ssl=maybe")) as batch, pytest.raises(ConfigurationError, match="ssl=maybe"):
        batch.nodes()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_tls_modes_of_mysql_mean_the_same_with_both_drivers(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=elsewhere"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)

    def server_with_tls():
        server = MariaDB()
        for file in (certificate, key):
            server._write(file.name, file.read_text())
        server._arguments += [f"--ssl-cert={server.folder / certificate.name}", f"--ssl-key={server.folder / key.name}"]
        return server

    def is_encrypted(url):
        with open_batch(url) as batch, batch.repository.main.connect() as connection:
            return bool(connection.exec_driver_sql("SHOW STATUS LIKE 'Ssl_cipher'").one()[1])

    with installed(server_with_tls) as server:
        url = server.create_database()
        for driver in ("mysqldb", "pymysql"):
            pytest.importorskip(MODULES[driver])
            with_mode = restyled(url, f"mysql+{driver}", "ssl-mode=")
            assert not is_encrypted(f"{with_mode}DISABLED")
            assert is_encrypted(f"{with_mode}PREFERRED")
            assert is_encrypted(f"{with_mode}REQUIRED")
            checks_name = f"REQUIRED&ssl_check_hostname=true&ssl_ca={certificate}"
            for mode in ("VERIFY_CA", f"VERIFY_IDENTITY&ssl-ca={certificate}", checks_name):
                with pytest.raises(RepositoryUnavailable, match=r"(?i)certificate"):
                    is_encrypted(with_mode + mode)
