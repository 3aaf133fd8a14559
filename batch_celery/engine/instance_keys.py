"""Finding the instance that a launch means, when the job's parameters have changed since that instance began.

An instance's key is the hash of all its identifying values. So the same launch gets another key once a parameter is
added or removed, or a default changes. The stored definitions show which keys the launch had before. A purge deletes
neither definitions nor keys.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from batch_celery.engine import definitions
from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.errors import DefinitionChanged
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.params import CheckedParams, key_of
from batch_celery.model.status import Status
from batch_celery.model.text import redact
from batch_celery.repository.columns import AnyRow
from batch_celery.repository.schema import executions, instances

NEW_PREFIX = "new:"
"""Starts the key of an instance that was forced to be new. No later launch with the same parameters finds it."""

Fields = Mapping[str, Mapping[str, Any]]
"""A job's parameters, as its graph describes them."""

_UUID = re.compile("[0-9a-f]{32}")


class _Index:
    """The instances of a job that were identified by a parameter which the job no longer has."""

    def __init__(self) -> None:
        self.keys: dict[frozenset[str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        """Instance keys, by the parameter names that the instance shares with today's job, then by the key of their
        values.
        """
        self.last_id = 0
        self.lock = threading.Lock()


_indexes: WeakKeyDictionary[Repository, dict[tuple[Any, ...], _Index]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _EarlierInstance:
    """An instance that began under another version of the job's parameters."""

    key: str
    fields: Fields
    identifying: dict[str, Any]
    values: dict[str, Any]
    """All of its parameters, including those that did not identify it and those that a restart has added."""
    execution_id: int | None
    is_finished: bool


def find(tx: RepositoryTransaction, job_name: str, graph: Graph, params: CheckedParams) -> str:
    """The key of the instance that these parameters mean. Raises DefinitionChanged if that cannot be known."""
    if (fields := graph["params"]) is None:
        return params.key
    others = [each for each in definitions.every(tx.repository, tx.connection) if _may_be_same_job(each, graph)]
    keys = dict(_earlier_keys(fields, params, [each["params"] or {} for each in others]))
    if lost := frozenset(name for each in others for name in _lost_names(each, graph)):
        keys = dict.fromkeys(_keys_with(tx, job_name, lost, params), fields) | keys
    if keys.keys() <= {params.key}:
        return params.key
    query = sa.select(instances).where(
        instances.c.job_name == job_name, instances.c.params_key.in_([params.key, *keys])
    )
    rows = tx.connection.execute(query.order_by(instances.c.id.desc())).all()
    if any(row.params_key == params.key for row in rows):
        return params.key
    first_refusal = None
    for row in rows:
        earlier = _read(tx, row, keys[row.params_key])
        if _may_be_meant(earlier, fields, params):
            if (refusal := _ambiguity(job_name, earlier, params)) is None:
                return earlier.key
            first_refusal = first_refusal or refusal
    if first_refusal is not None:
        raise first_refusal
    return params.key


def _may_be_same_job(other: Graph, graph: Graph) -> bool:
    """Whether a definition may be another version of this job. Definitions are stored without a job's name."""
    theirs, ours = (other["params"] or {}).keys(), (graph["params"] or {}).keys()
    shares_a_step = not other["steps"].keys().isdisjoint(graph["steps"])
    return other["params"] != graph["params"] and (shares_a_step or theirs <= ours or theirs >= ours)


def _identifying(fields: Fields | None) -> set[str]:
    return {name for name, field in (fields or {}).items() if field["identifying"]}


def _lost_names(other: Graph, graph: Graph) -> set[str]:
    if other["steps"].keys().isdisjoint(graph["steps"]):
        return set()
    return _identifying(other["params"]) - _identifying(graph["params"])


def _earlier_keys(fields: Fields, params: CheckedParams, versions: list[Fields]) -> Iterator[tuple[str, Fields]]:
    """The keys that this launch had under each version."""
    for version in {repr(each): each for each in versions}.values():
        # A job that declared no parameters was identified by whatever the launch gave.
        names = _identifying(version) if version else params.values.keys() - params.omitted
        kept = {name: params.values[name] for name in names if name in params.values}
        old_defaults = {
            name: field["default"]
            for name, field in version.items()
            if name in names and "default" in field and (name not in kept or name in params.omitted)
            if not _is_default(fields.get(name, {}), field["default"])
            and not _default_is_computed(fields.get(name, {}))
        }
        lost, gained = names - params.values.keys(), params.identifying.keys() - version.keys()
        if len(lost) == len(gained) == 1:  # It may have been renamed.
            yield key_of(old_defaults | kept | {lost.pop(): params.values[gained.pop()]}), version
        for values in (old_defaults | kept, kept | old_defaults):
            if values.keys() == names:
                yield key_of(values), version


def _keys_with(tx: RepositoryTransaction, job_name: str, lost: frozenset[str], params: CheckedParams) -> list[str]:
    """The keys of the instances that a `lost` parameter identified, and that agree with `params` on all others."""
    index = _indexes.setdefault(tx.repository, {}).setdefault((job_name, lost, *params.identifying), _Index())
    # Each process reads an instance once. Older code may still add some during a deploy.
    last_id = tx.connection.scalar(sa.select(sa.func.max(instances.c.id))) or 0
    query = sa.select(instances.c.id, instances.c.params_key, instances.c.params).where(
        instances.c.id.between(index.last_id + 1, last_id),
        instances.c.job_name + "" == job_name,  # Keeps SQLite from walking all of the job's instances by their index.
        sa.or_(*(instances.c.params.contains(f"{json.dumps(name)}:", autoescape=True) for name in sorted(lost))),
        ~instances.c.params_key.startswith(NEW_PREFIX),
    )
    rows = tx.connection.execute(query.order_by(instances.c.id)).all()
    with index.lock:
        for row in rows:
            shared = {name: value for name, value in codec.loads(row.params).items() if name in params.identifying}
            index.keys[frozenset(shared)][key_of(shared)].append(row.params_key)
        index.last_id = last_id
        return [
            key
            for names, keys in index.keys.items()
            for key in keys.get(key_of({name: params.values[name] for name in names}), ())[-100:]
        ]


def _read(tx: RepositoryTransaction, instance: AnyRow, presumed: Fields) -> _EarlierInstance:
    identifying = codec.loads(instance.params)
    columns = (executions.c.id, executions.c.definition_id, executions.c.params, executions.c.status)
    query = sa.select(*columns).filter_by(instance_id=instance.id).order_by(executions.c.number)
    if not (runs := tx.connection.execute(query).all()):
        return _EarlierInstance(instance.params_key, presumed, identifying, identifying, None, is_finished=True)
    fields = definitions.load(tx.repository, tx.connection, runs[0].definition_id)["params"] or {}
    values = codec.loads(runs[-1].params) | identifying
    is_finished = runs[-1].status in (Status.COMPLETED, Status.ABANDONED)
    return _EarlierInstance(instance.params_key, fields, identifying, values, runs[-1].id, is_finished)


def _may_be_meant(earlier: _EarlierInstance, fields: Fields, params: CheckedParams) -> bool:
    lost_values = [value for name, value in earlier.identifying.items() if name not in params.values]
    for name, value in params.identifying.items():
        field, is_omitted = fields[name], name in params.omitted
        if name in earlier.values:
            was = earlier.values[name]
            had_default = _is_default(earlier.fields.get(name, {}), was) and not _default_is_computed(field)
            fits = _same(was, value) or (is_omitted and had_default)
        elif not is_omitted and any(_same(value, each) for each in lost_values):
            fits = True
        elif _default_is_computed(field) or ("computed" in field and _tells_runs_apart(value)):
            # A default such as today's date tells the runs apart. An old instance that lacks it may be resumed. But a
            # finished one must not match, or every later launch would be refused as already complete.
            fits = is_omitted and not earlier.is_finished
        else:
            fits = is_omitted or _is_default(field, value) or ("computed" in field and value in ([], {}))
        if not fits:
            return False
    return True


def _default_is_computed(field: Mapping[str, Any]) -> bool:
    """Whether a default looks computed at import, as in `day: date = date.today()`.

    Such a default differs between processes although no release has changed it.
    """
    text = re.sub("[-_/]", "", str(field.get("default", "")))
    days = (date.today() + timedelta(offset) for offset in range(-2, 3))
    return any(f"{day:%Y%m%d}" in text for day in days) or bool(_UUID.fullmatch(text))


def _tells_runs_apart(computed: object) -> bool:
    """Whether a computed default differs from run to run.

    Dates, times, counters and random ids do, and they have digits. A list or a word is taken to be a fixed setting.
    """
    return not isinstance(computed, list | dict) and any(map(str.isdigit, str(computed)))


def _ambiguity(job_name: str, earlier: _EarlierInstance, params: CheckedParams) -> DefinitionChanged | None:
    """The refusal, if the launch could mean this instance just as well as another one."""
    which = "a purged execution" if earlier.execution_id is None else f"execution {earlier.execution_id}"
    for name, was in earlier.values.items():
        ran = f"Job {job_name!r} has run with {name}={was!s:.200}, as {which}"
        if name in params.identifying and not _same(was, today := params.identifying[name]):
            message = (
                f"{ran}, but the default is now {name}={today!s:.200}. Give {name}={was!s:.200} to mean that "
                f"instance. Give {name}={today!s:.200} to start another, which does all of the work again."
            )
        elif name in earlier.identifying and name not in params.identifying and not _is_kept(earlier, name, params):
            go_on = "" if earlier.is_finished else f"To go on with it, restart {which}. "
            message = (
                f"{ran}, but {name!r} no longer identifies an instance, so this launch may be the same work. {go_on}"
                "To do all of the work again as a new instance, pass --new (new=True in Python)."
            )
        else:
            continue
        return DefinitionChanged(redact(message), earlier.execution_id)
    return None


def _is_kept(earlier: _EarlierInstance, name: str, params: CheckedParams) -> bool:
    """For a parameter that no longer identifies: whether this launch means the value that the instance has."""
    was = earlier.identifying[name]
    if name in params.values and name not in params.omitted:
        return _same(was, params.values[name])
    return _is_default(earlier.fields.get(name, {}), was)


def _is_default(field: Mapping[str, Any], value: object) -> bool:
    return "default" in field and _same(field["default"], value)


def _same(one: object, other: object) -> bool:
    return codec.canonical({"": one}) == codec.canonical({"": other})
