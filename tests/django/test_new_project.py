"""Follows docs/django.md in a new project, and runs that project's own tests, as a reader would."""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "django.md").read_text(encoding="utf-8")
FIRST_RUN, SECOND_RUN, TESTS = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.succeed("django-admin startproject shop . && python manage.py startapp customers")
        for code, name, is_addition in re.findall(r"```python\n(# (\S+\.py)(, at the end)?\n.*?)```", PAGE, re.DOTALL):
            self.write(name, code, "a" if is_addition else "w")

    def write(self, name, code, mode="a"):
        with (self.folder / name).open(mode) as file:
            file.write(f"{code}\n")

    def run(self, script):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "DJANGO_"))}
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
        env["PYTHONPATH"] = str(ROOT)
        env["PYTEST_ADDOPTS"] = f"-p no:celery -p no:docker_tools --basetemp={self.folder / '.tmp'}"
        command = ["sh", "-ec", script]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True, timeout=150)
        return done.returncode, done.stdout + done.stderr

    def succeed(self, script):
        code, output = self.run(script)
        assert code == 0, output
        return output

    def count(self, rows):
        with closing(sqlite3.connect(self.folder / "db.sqlite3")) as db:
            return db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_backfill_fails_is_mended_and_goes_on(project):
    filled = "customers_customer WHERE domain = 'example.com'"
    code, output = project.run(FIRST_RUN)
    assert (code, project.count(filled)) == (1, 3000) and "IndexError" in output, output
    assert "2,000" in project.succeed(SECOND_RUN)
    assert project.count(filled) == 5000

    output = project.succeed(TESTS)
    assert "Ran 2 tests" in output and "1 passed" in output, output
    assert (project.count("customers_customer"), project.count("batch_execution")) == (5000, 2)
    assert not [*project.folder.glob("test.sqlite3*"), *project.folder.glob("batch.sqlite3*")]


def test_a_test_run_on_postgresql_never_reaches_the_real_databases(project, postgres_url):
    url = sa.make_url(postgres_url)
    entry = {"ENGINE": "django.db.backends.postgresql", "HOST": url.host, "PORT": url.port, "USER": url.username}
    entry["NAME"] = url.database
    other = {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.sqlite3"}
    # The setting names the real database by its URL, as a host's environment would.
    real = url.set(drivername="postgresql").render_as_string()
    databases = {"default": entry, "other": other}
    project.write("shop/settings.py", f"DATABASES = {databases}")
    project.write("shop/settings.py", f"CELERY_BATCH_DATABASE_URL = {real!r}")
    project.write("customers/tasks.py", "from customers import more_jobs")
    shutil.copy(Path(__file__).with_name("users_jobs.py"), project.folder / "customers" / "more_jobs.py")
    shutil.copy(Path(__file__).with_name("users_suite.py"), project.folder / "test_more.py")

    output = project.succeed("pytest --ds shop.settings --no-migrations -W error::pytest.PytestWarning test_more.py")

    assert "6 passed" in output, output
    assert not (project.folder / "other.sqlite3").exists()
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        assert sa.inspect(connection).get_table_names() == []
        assert not connection.exec_driver_sql(f"SELECT 1 FROM pg_database WHERE datname = 'test_{url.database}'").all()


def test_a_process_without_django_imports_none_of_it(tmp_path):
    script = """if True:
        import sys, celery, kombu.utils.json
        kombus = set(sys.modules)  # It imports a little of Django if that is installed.
        import batch_celery, batch_celery.testing
        batch = batch_celery.Batch(celery.Celery(broker="batch://"))
        assert batch.job("greet", batch_celery.Tasklet("greet", lambda ctx: None)).run().status == "COMPLETED"
        assert not [name for name in set(sys.modules) - kombus if name.startswith("django")]"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
