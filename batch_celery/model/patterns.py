"""Matching exit codes against the patterns of transitions."""

from fnmatch import fnmatchcase


def matches(pattern: str, exit_code: str) -> bool:
    # Only * and ? are special, so fnmatch's character classes are switched off.
    return fnmatchcase(exit_code, pattern.replace("[", "[[]"))


def specificity(pattern: str) -> tuple[bool, int, int, str]:
    """A sort key that puts the most specific pattern first."""
    literals = len(pattern) - pattern.count("*") - pattern.count("?")
    return "*" in pattern, -literals, -pattern.count("?"), pattern
