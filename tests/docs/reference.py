"""Reads the entries of docs/reference, and compares each with the code that it describes."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from inspect import Parameter

from batch_celery import Step

SIGNATURE = re.compile(r"```text\n\w*(\(.*?\))\n```", re.S)
MEMBER_TABLE = re.compile(r"^\| Name \|.*\n.*\n((?:\|.*\n)+)", re.M)


def sections(page):
    """The text under each heading, by the heading."""
    parts = re.split(r"^#+ (.+)\n", page, flags=re.M)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def parameters_of(target):
    """A callable's parameters as the reference shows them. The options of every step are `**options`."""
    fields = {each.name: each for each in dataclasses.fields(target)} if dataclasses.is_dataclass(target) else {}
    is_step = isinstance(target, type) and issubclass(target, Step) and target is not Step
    shared = parameters_of(Step) if is_step else []
    found = []
    for each in inspect.signature(target).parameters.values():
        default = each.default
        if each.name in fields and callable(fields[each.name].default_factory):
            default = fields[each.name].default_factory()
        elif inspect.isfunction(default):
            default = ...
        elif isinstance(default, float) and default.is_integer():
            default = int(default)
        shown = Parameter(each.name, each.kind, default=default)
        if each.name != "self" and shown not in shared and not (is_step and each.kind is each.VAR_KEYWORD):
            found.append(shown)
    return [*found, Parameter("options", Parameter.VAR_KEYWORD)] if is_step else found


def signature_of(target):
    return normalized(str(inspect.Signature(parameters_of(target))))


def signature_in_source(path):
    """The signature of the only `__init__` in a file that is not to be imported."""
    (init,) = (each for each in ast.walk(ast.parse(path.read_text())) if getattr(each, "name", "") == "__init__")
    for argument in ast.walk(init.args):
        argument.annotation = None
    return inspect.signature(eval(f"lambda {ast.unparse(init.args)}: None"))


def normalized(signature):
    """The same text for any spacing and quotes."""
    return f"({ast.unparse(ast.parse(f'def f{signature}: pass').body[0].args)})".replace("Ellipsis", "...")


def members_of(cls, described):
    """The public methods and attributes that `cls` adds to those of its `described` base classes."""
    if issubclass(cls, enum.Enum):
        return set(cls.__members__) | {name for name, value in vars(cls).items() if isinstance(value, property)}
    names = {name for base in cls.__mro__ for name in (*vars(base), *_attributes(base))}
    for base in cls.__mro__[1:]:
        if base in described or not base.__module__.startswith("batch_celery"):
            names -= {*dir(base), *_attributes(base)}
    return {name for name in names if not name.startswith("_")}


def _attributes(cls):
    """Those that a class declares, or sets in `__init__`."""
    names = set(inspect.get_annotations(cls))
    init = vars(cls).get("__init__")
    if cls.__module__.startswith("batch_celery") and init and init.__code__.co_filename.endswith(".py"):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
    return names


def members_shown(text):
    """Each member in an entry's table, with its signature, or "" for an attribute."""
    rows = "".join(MEMBER_TABLE.findall(text)).splitlines()
    return dict(each for row in rows for each in re.findall(r"`(\w+)(\(.*?\))?`", row.split(" | ")[0]))


def arguments_shown(text):
    """The names in the first column of an entry's table of arguments."""
    rows = "".join(re.findall(r"^\| Argument \|.*\n.*\n((?:\|.*\n)+)", text, re.M)).splitlines()
    return {name for row in rows for name in re.findall(r"`(\w+)`", row.split(" | ")[0])}
