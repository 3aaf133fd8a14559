"""The architecture page names only code that exists."""

import re

from tests.support.processes import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
SOURCE = ROOT / "batch_celery"


def test_every_path_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)

    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / path if path.startswith("tests/") else SOURCE / path).exists()] == []


def test_every_name_is_defined_in_its_file():
    places = re.findall(r"`(\w+)`(?: protocol)? in\s+`([\w/]+\.py)`", PAGE)

    def defines(name, path):
        return re.search(rf"^(def |class )?{name}\b", (SOURCE / path).read_text(encoding="utf-8"), re.MULTILINE)

    assert len(places) > 5
    assert [place for place in places if not defines(*place)] == []


def test_the_packages_are_all_listed():
    packages = [f"`{path.parent.name}/`" for path in SOURCE.glob("*/__init__.py")]

    assert [package for package in packages if package not in PAGE] == []
