"""The package as users get it: installed outside the checkout, and running the README's first example."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import Command
from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

README = (ROOT / "README.md").read_text(encoding="utf-8")


def check(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(python, requirement, cwd):
    """With this environment's build backend and dependencies, so that nothing is downloaded."""
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--ignore-installed"]
    check(python, "-m", "pip", "install", *options, requirement, cwd=cwd)


@pytest.fixture
def source(tmp_path):
    """A copy of the project as it stands, which need not be a git clone."""
    copy = tmp_path / "source"
    for name in ("batch_celery", "workers"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def python(tmp_path):
    """A new environment that sees the installed libraries, but not the .pth file that leads to the checkout."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python"


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def run_the_example(python, folder):
    folder.mkdir()
    (folder / "shop.py").write_text(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1])
    where = check(python, "-c", "import batch_celery; print(batch_celery.__file__)", cwd=folder)
    assert Path(where.strip()).is_relative_to(python.parents[1])
    assert check(python, "shop.py", cwd=folder) == "COMPLETED\n"


@pytest.fixture(autouse=True)
def no_way_to_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def test_the_readme_works_from_a_wheel(source, python, tmp_path):
    check(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    install(python, *(tmp_path / "dist").glob("*.whl"), cwd=tmp_path)
    (package,) = python.parents[1].rglob("site-packages/batch_celery")
    assert (package / "py.typed").exists()
    for folder in ("flower/templates", "flower/static", "repository/migrations"):
        assert files_in(package / folder) == files_in(source / "batch_celery" / folder) != set()
    assert not list(python.parents[1].rglob("site-packages/workers"))

    run_the_example(python, tmp_path / "project")

    outputs = []
    for line in re.findall(r"^celery -A shop .*", README, re.MULTILINE):
        command = Command([python, "-m", *line.split()], tmp_path / "project", os.environ, forked=False)
        try:
            result = command.result()
        finally:
            command.kill()
        assert result.code == 0, result
        outputs.append(result.out)
    assert "Execution 2 of payments: COMPLETED" in outputs[0]
    assert "payments.csv:3" in outputs[1]


def test_the_readme_works_from_a_git_url(source, python, tmp_path):
    if shutil.which("git") is None and os.environ.get("CI") != "true":
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        check("git", *words, cwd=source)
    install(python, f"git+{source.as_uri()}", cwd=tmp_path)

    run_the_example(python, tmp_path / "project")
