"""The versions that pyproject.toml allows."""

import tomllib

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.support.processes import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
FOR_USERS = [*(line for name in EXTRAS.keys() - {"dev"} for line in EXTRAS[name]), *PROJECT["dependencies"]]
# If a library is named twice, the later line wins.
_REQUIREMENTS = {each.name: each for each in map(Requirement, [*EXTRAS["dev"], *FOR_USERS])}


def lower_bound(specifiers):
    (version,) = [each.version for each in specifiers if each.operator == ">="]
    return version


def oldest(*names):
    return [f"{_with_extras(name)}=={lower_bound(_REQUIREMENTS[name].specifier)}" for name in names]


def newest(*names):
    """An installer takes the newest version that these allow."""
    return [str(_REQUIREMENTS[name]) for name in names]


def oldest_python():
    return lower_bound(SpecifierSet(PROJECT["requires-python"]))


def newest_python():
    versions = [each.rpartition(" ")[2] for each in PROJECT["classifiers"] if "Python :: 3." in each]
    return max(versions, key=lambda version: int(version.partition(".")[2]))


def _with_extras(name):
    extras = ",".join(_REQUIREMENTS[name].extras)
    return f"{name}[{extras}]" if extras else name
