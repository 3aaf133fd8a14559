"""Spells the tags that a rendering puts around its records. Checkpoints hold digests of this text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from html import escape

from batch_celery.items.files.xml.names import BUILT_IN, Name, Path, found_name


def escaped(text: str) -> str:
    """For text or an attribute's value, on one line."""
    return re.sub(r"[\t\n\r]", lambda space: f"&#{ord(space[0])};", escape(text))


def start_tag(name: Name, attributes: Mapping[str, str], default: str | None) -> str:
    """`default` is the namespace of the enclosing tag, or None if that is not known."""
    tag = f"<{name.local}" if name.namespace == default else f'<{name.local} xmlns="{escaped(name.namespace or "")}"'
    for number, (key, value) in enumerate(attributes.items()):
        local, namespace, _ = found_name(key)
        if namespace == BUILT_IN["xml"]:
            local = f"xml:{local}"
        elif namespace:
            local = f'xmlns:a{number}="{escaped(namespace)}" a{number}:{local}'
        tag += f' {local}="{escaped(value)}"'
    return f"{tag}>"


def start_tags(path: Path, default: str | None) -> str:
    above = [default, *(name.namespace for name in path)]
    return "".join(start_tag(name, {}, namespace) for name, namespace in zip(path, above, strict=False))


def end_tags(text: str) -> str:
    """Those of the elements that a text of such tags leaves open."""
    names: list[str] = []
    for slash, name in re.findall(r"<(/?)([^\s>]+)", text):
        names = names[:-1] if slash else [*names, name]
    return "".join(f"</{name}>" for name in reversed(names))
