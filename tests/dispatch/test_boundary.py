"""Only dispatch/internals may use the undocumented parts of Celery and Kombu.

Import-linter sees neither attributes nor the modules inside another package, so these tests check those.
"""

import ast
import importlib
from pathlib import Path

import batch_celery

PACKAGE = Path(batch_celery.__file__).parent
# Import-linter keeps Celery out of the packages below these.
FILES = [PACKAGE / "batch.py"] + [
    path
    for name in ("api", "cli", "dispatch", "flower", "testing")
    for path in (PACKAGE / name).rglob("*.py")
    if path.parent.name != "internals"
]
TREES = {path.relative_to(PACKAGE.parent): ast.parse(path.read_text()) for path in FILES}
DOCUMENTED_MODULES = {"celery", "celery.events.state", "celery.exceptions", "celery.result", "celery.schedules"}
NAMED_TUPLE_METHODS = {"_asdict", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def celery_names(cls):
    """The attributes that a class inherits from Celery or Kombu, including those that `__init__` sets."""
    bases = [base for base in cls.__mro__ if base.__module__.startswith(("celery.", "kombu."))]
    constructors = [base.__init__.__code__ for base in bases if "__init__" in vars(base)]
    return {name for base in bases for name in dir(base)} | {name for code in constructors for name in code.co_names}


def test_only_celerys_documented_modules_are_imported():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    imported = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}

    assert {name for name in imported if name.partition(".")[0] == "celery"} == DOCUMENTED_MODULES


def test_no_private_attribute_of_another_object_is_used():
    found = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, tree in TREES.items()
        if path.name != "failures.py"  # It patches our own runtime, and has no Celery object.
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in NAMED_TUPLE_METHODS
        if ast.unparse(node.value) not in ("self", "cls", "super()")
    ]

    assert found == []


def test_no_subclass_uses_or_overrides_a_private_name_of_celerys():
    found, subclasses = [], 0
    for path, tree in TREES.items():
        for definition in tree.body:
            if isinstance(definition, ast.ClassDef) and definition.bases and path.parts[1] in ("api", "dispatch"):
                module = importlib.import_module(".".join(path.with_suffix("").parts))
                inherited = celery_names(getattr(module, definition.name))
                used = {getattr(node, field, None) for node in ast.walk(definition) for field in ("attr", "name", "id")}
                found += [f"{path} {definition.name}.{name}" for name in used & inherited if is_private(name)]
                subclasses += bool(inherited)

    assert subclasses > 0
    assert found == []
