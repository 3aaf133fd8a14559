"""Runs the Python blocks of each page, top to bottom, as one script in a process of its own and an empty folder."""

import os
import re
import sys

import pytest
from markdown_it import MarkdownIt

from tests.support.processes import ROOT, Process

pytestmark = pytest.mark.slow

NOT_RUN = re.compile(r"<!-- not run: \S.*-->")


def script_of(markdown):
    """The page's runnable code, each line at the number that it has in the page, so tracebacks point there."""
    page = markdown.split("\n")
    script = [""] * len(page)
    for token in MarkdownIt().parse(markdown):
        if token.type == "fence" and token.info.lower().split()[:1] in (["python"], ["py"]):
            fence = token.map[0]
            line_before = "\n".join(page[:fence]).rstrip().rpartition("\n")[2]
            if not NOT_RUN.search(line_before):
                code = token.content.removesuffix("\n").split("\n")
                script[fence + 1 : fence + 1 + len(code)] = code
    return "\n".join(script).rstrip()


def run(script, folder):
    """Return the script's exit code and output."""
    (folder / "example.py").write_text(script, encoding="utf-8")
    (folder / "empty").mkdir()
    env = os.environ | {"PYTHONPATH": str(folder), "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", "example"]
    process = Process(command, folder / "output.log", forked=True, cwd=folder / "empty", env=env)
    try:
        return process.wait(timeout=150), process.log()
    except BaseException as error:
        error.add_note(process.log())
        raise
    finally:
        process.kill()  # with any worker that the page started


DOCS = [page for page in sorted(ROOT.glob("docs/**/*.md")) if script_of(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: str(page.relative_to(ROOT)))
def test_the_examples_of_a_page_run(page, tmp_path):
    script = script_of(page.read_text(encoding="utf-8"))
    assert script, f"{page.name} has no example to run."

    code, output = run(script, tmp_path)

    if code:
        pytest.fail(f"The examples exited with {code}. Line numbers are those of {page}.\n{output}", pytrace=False)


def test_a_wrong_example_fails_at_its_line_in_the_page(tmp_path):
    page = [
        "```python",
        "total = 1",
        "```",
        "<!-- not run: needs a server -->",
        "```python",
        "total = 2",
        "```",
        "- In a list:",
        "  ```python",
        "  assert total == 2",
        "  ```",
    ]

    code, output = run(script_of("\n".join(page)), tmp_path)

    assert code == 1
    assert "line 10" in output
    assert "AssertionError" in output
