"""Telling whether a worker's code has a step. In a rolling deploy, workers differ."""

from collections.abc import Iterator

from batch_celery.model.graph import Graph
from batch_celery.model.jobs import JobDefinition
from batch_celery.model.partitions import Partitioned
from batch_celery.model.steps import Chunk

LISTENER = "listener"
"""The kind of a unit that calls a job's listeners. Any worker that has the job can run it."""


def step_key(name: str, kind: str, partition_name: str | None) -> str:
    """A step that a deploy has turned into another kind, or has partitioned, counts as another step."""
    return f"{name} {kind} {'step' if partition_name is None else 'partition'}"


def step_keys(job: JobDefinition, *names: str) -> Iterator[str]:
    """The keys of the units of the named steps."""
    for name in names:
        yield step_key(name, job.graph["steps"][name]["kind"], None)
        if isinstance(step := job.steps[name], Partitioned):
            yield step_key(name, "chunk" if isinstance(step.step, Chunk) else "tasklet", "")


def member_keys(graph: Graph) -> set[str]:
    """The keys of a pipeline's members. Other jobs have none."""
    return {f"{key} member {spec['definition']}" for key, spec in graph.get("pipeline", {}).items()}
