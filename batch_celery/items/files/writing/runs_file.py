"""The hidden `.runs` file beside a partitioned step's output. It lists the runs that have published files there."""

from __future__ import annotations

import json
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from batch_celery.items.files.writing.partition_files import as_pattern, hidden_file
from batch_celery.items.files.writing.places import Place
from batch_celery.model.stored import Format, Key, RecordFormat
from batch_celery.queries.partition_plans import Plan

_RUN = RecordFormat(
    "entry of a .runs file",
    keys={
        "repository": Key("repository"),
        "instance_id": Key("instance_id"),
        "step_name": Key("step_name"),
        "visit": Key("visit"),
        "job_name": Key("job_name"),
        "execution_id": Key("execution_id"),
        "root_id": Key("root_id"),
        "count": Key("count", absent=0),
        "prefix": Key("prefix", absent=""),
        "has_published": Key("has_published", absent=False),
        "blocked_by": Key("blocked_by", absent=None),
        "replaced_by": Key("replaced_by", absent=None),
    },
)


@dataclass
class PathWriter:
    """A run, in this package: one step of one instance that writes to the path. It spans the step's restarts."""

    repository: str
    instance_id: int
    step_name: str
    visit: int
    job_name: str
    execution_id: int
    root_id: int
    count: int = 0
    """How many numbered files it writes. Their number varies between runs, so the next run removes them."""
    prefix: str = ""
    has_published: bool = False
    blocked_by: str | None = None
    """The run that blocked `execution_id`. All its partitions are refused, even after the blocking run has ended."""
    replaced_by: str | None = None

    @property
    def plan(self) -> Plan:
        return Plan(self.instance_id, self.step_name, self.visit)

    def is_part_of(self, other: PathWriter) -> bool:
        """Whether both are steps of one instance, or of a job and its child."""
        is_related = self.instance_id == other.instance_id or self.root_id == other.root_id
        return self.repository == other.repository and is_related

    def __str__(self) -> str:
        return f"execution {self.execution_id} of job {self.job_name!r}"


class RunsFile:
    def __init__(self, place: Place, output: Path) -> None:
        self._place = place
        self._path = hidden_file(as_pattern(output), ".runs")
        self._format = Format(f"list of runs ({place.file(self._path).name})")
        # Version 0.1.0 kept only a JSON list of the numbered partitions' names, in another file.
        self._old_path = hidden_file(output, ".partitions")

    def exists(self) -> bool:
        return self._place.exists(self._path) or self._place.exists(self._old_path)

    def load(self) -> list[PathWriter]:
        try:
            stored = json.loads(self._place.read_text(self._path))
        except FileNotFoundError:
            return []
        # A file from before the format had a version is a bare list.
        entries = stored if isinstance(stored, list) else self._format.open(stored)["runs"]
        return [PathWriter(**_RUN.load(entry)) for entry in entries]

    def save(self, runs: list[PathWriter]) -> None:
        """Call it inside `locked`."""
        if runs:
            self._place.replace_text(self._path, json.dumps(self._format.stamp({"runs": list(map(_RUN.dump, runs))})))
        else:
            self._place.remove(self._path)

    def old_names(self) -> list[str]:
        """The numbered partitions whose files version 0.1.0 has published."""
        with suppress(FileNotFoundError):
            return list(json.loads(self._place.read_text(self._old_path)))
        return []

    def forget_old_names(self) -> None:
        self._place.remove(self._old_path)

    def locked(self) -> AbstractContextManager[None]:
        return self._place.locked(self._path.with_suffix(".lock"))
