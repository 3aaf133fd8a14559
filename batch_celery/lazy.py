"""Loading a package's exported names on first use."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec


def names_of(package: str) -> Callable[[str], object]:
    """A `__getattr__` for `package`, which gives the names that its module `public` exports."""

    def get(name: str) -> object:
        # `from package import module` asks here before it looks for the module.
        if name == "__all__" or not (name.startswith("_") or find_spec(f"{package}.{name}")):
            public = import_module(f"{package}.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get
