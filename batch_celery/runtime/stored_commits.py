"""A commit as a step database stores it in `batch_checkpoint`, so that a later owner can repeat it in the repository.

The keys and tags here are stored data. They stay as they are when the classes are renamed.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from batch_celery.engine.calls import StoredCall
from batch_celery.engine.commits import Commit
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.results import Counts, SkippedItem
from batch_celery.model.stored import Format, Key, RecordFormat
from batch_celery.model.waits import Wait
from batch_celery.repository.formats import dump_outcome, load_outcome
from batch_celery.runtime.conclusions import Conclusion, End, OpenFlow, OpenJob, OpenPartitions, Sleep


class StepCommit(NamedTuple):
    work: Commit
    conclusion: Conclusion | None = None
    """Set if the commit finishes the work of the unit's stage, or puts the unit to sleep."""


_COMMIT = Format("commit in batch_checkpoint")
_CONCLUSION = Format("conclusion in batch_checkpoint")
_COUNTS = RecordFormat(
    "set of counts in batch_checkpoint",
    keys={
        "read": Key("read", 0),
        "written": Key("written", 0),
        "filtered": Key("filtered", 0),
        "read_skips": Key("read_skips", 0),
        "process_skips": Key("process_skips", 0),
        "write_skips": Key("write_skips", 0),
        "retries": Key("retries", 0),
        "commits": Key("commits", 0),
    },
)
_SKIPPED = RecordFormat(
    "skipped item in batch_checkpoint",
    keys={
        "step": Key("step"),
        "partition": Key("partition"),
        "phase": Key("phase"),
        "position": Key("position"),
        "error_type": Key("error_type"),
        "error": Key("error"),
        "item": Key("item", None),
        "source": Key("source", None),
        "line": Key("line", None),
        "record": Key("record", None),
        "header": Key("header", None),
    },
)


def dump(commit: StepCommit) -> dict[str, Any]:
    """The limit on skips is left out, because the skips of a commit that was made must be recorded in any case."""
    work, conclusion = commit
    plain: dict[str, object] = {
        "checkpoint": work.checkpoint,
        "counts": _COUNTS.dump(work.counts),
        "skipped": [_SKIPPED.dump(each) for each in work.skipped],
        "progress": work.progress,
    }
    if work.calls:
        plain["calls"] = [[c.item_key, c.partition_name, c.item, c.state, c.data] for c in work.calls]
    return _COMMIT.stamp({"work": plain, "then": None if conclusion is None else _dump_conclusion(conclusion)})


def load(stored: Mapping[str, Any]) -> StepCommit:
    document = _COMMIT.open(stored)
    plain = document["work"]
    skipped = [SkippedItem(**_SKIPPED.load(each)) for each in plain["skipped"]]
    work = Commit(plain["checkpoint"], Counts(**_COUNTS.load(plain["counts"])), skipped, plain["progress"])
    work.calls += (StoredCall(*row) for row in plain.get("calls", ()))
    if document["then"] is None:
        return StepCommit(work)
    tag, values = document["then"]
    return StepCommit(work, _CONCLUSION.choose(tag, _LOADERS)(values))


def _dump_conclusion(conclusion: Conclusion) -> list[object]:
    match conclusion:
        case End():
            return ["End", {"outcome": dump_outcome(conclusion.outcome)}]
        case OpenPartitions():
            # The placement is left out, because its nodes may be gone when a later owner reads this.
            rows = [[p.name, p.values, p.transferable, p.checkpoint, p.progress] for p in conclusion.plan]
            return ["OpenPartitions", {"kind": conclusion.kind, "plan": rows, "ordered": conclusion.ordered}]
        case Sleep():
            wait = conclusion.wait
            return ["Sleep", {"seconds": wait.seconds, "reason": wait.reason, "ends_call": conclusion.ends_call}]
        case OpenFlow():
            return ["OpenFlow", {}]
        case OpenJob():
            return ["OpenJob", {"params": conclusion.params}]
    raise TypeError(f"{conclusion!r} commits no work, so it is never stored.")


def _load_partitions(values: Mapping[str, Any]) -> OpenPartitions:
    plan = [
        PlannedPartition(name=row[0], values=row[1], transferable=row[2], checkpoint=row[3], progress=row[4])
        for row in values["plan"]
    ]
    return OpenPartitions(values["kind"], plan, node_ids=[], ordered=values.get("ordered", False))


_LOADERS: dict[str, Callable[[Mapping[str, Any]], Conclusion]] = {
    "End": lambda values: End(load_outcome(values["outcome"])),
    "OpenPartitions": _load_partitions,
    "OpenFlow": lambda values: OpenFlow(),
    "OpenJob": lambda values: OpenJob(values["params"]),
    "Sleep": lambda values: Sleep(Wait(values["seconds"], values["reason"]), values["ends_call"]),
}
