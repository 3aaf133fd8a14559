"""Users copy from the example app, so it may import only what the docs promise."""

import ast
import re
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = {
    "batch_celery",
    *(f"batch_celery.{name}" for name in ("items", "items.arrow", "pipelines", "signals")),
}


def imports_of(path):
    """Each (module, name) that a file imports. The name is None for `import module`."""
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.ImportFrom):
            yield from ((statement.module or "", alias.name) for alias in statement.names)
        elif isinstance(statement, ast.Import):
            yield from ((alias.name, None) for alias in statement.names)


def test_the_example_app_imports_only_documented_public_names():
    documented = set(re.findall(r"\w+", " ".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))))
    imports = {each for path in ROOT.glob("workers/**/*.py") for each in imports_of(path)}
    ours = {(module, name) for module, name in imports if module.startswith("batch_celery")}

    assert ("batch_celery.items", "CsvReader") in ours
    assert {module for module, _ in ours} <= PUBLIC_MODULES
    assert [(module, name) for module, name in ours if name not in import_module(module).__all__] == []
    assert [name for _, name in ours if name not in documented] == []
