"""Telling whether a worker's code has a step. In a rolling deploy, workers differ."""

LISTENER = "listener"
"""The kind of a unit that calls a job's listeners. Any worker that has the job can run it."""


def step_key(name: str, kind: str, partition_name: str | None) -> str:
    """A step that a deploy has turned into another kind, or has partitioned, counts as another step."""
    return f"{name} {kind} {'step' if partition_name is None else 'partition'}"
