"""Stored graphs, and the latest definition of each job that a worker has."""

import hashlib
import json
from collections.abc import Mapping
from typing import cast

import sqlalchemy as sa

from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.stored import Format
from batch_celery.repository.columns import now, upsert
from batch_celery.repository.schema import definitions, jobs

_FORMAT = Format("job definition")
_BATCH = 500


def save(connection: sa.Connection, graph: Graph) -> str:
    """Store a graph under the hash of its content."""
    params = codec.dumps(graph["params"], "The defaults of the parameters")
    text = json.dumps(_FORMAT.stamp({**graph, "params": params}))
    definition_id = hashlib.sha256(text.encode()).hexdigest()
    # Reading first keeps launches of one job from queueing for this row's lock.
    if connection.scalar(sa.select(definitions.c.id).where(definitions.c.id == definition_id)) is None:
        upsert(connection, definitions, {"id": definition_id}, {"graph": text})
    return definition_id


def load(repository: Repository, connection: sa.Connection, definition_id: str) -> Graph:
    if definition_id not in repository.graphs:
        text = connection.execute(sa.select(definitions.c.graph).where(definitions.c.id == definition_id)).scalar_one()
        repository.graphs[definition_id] = _decode(text)
    return repository.graphs[definition_id]


def every(repository: Repository, connection: sa.Connection) -> list[Graph]:
    """Every version of every job that was ever launched or registered."""
    ids = connection.scalars(sa.select(definitions.c.id)).all()
    unread = [each for each in ids if each not in repository.graphs]
    for first in range(0, len(unread), _BATCH):
        rows = connection.execute(sa.select(definitions).where(definitions.c.id.in_(unread[first : first + _BATCH])))
        repository.graphs.update({row.id: _decode(row.graph) for row in rows})
    return [repository.graphs[each] for each in ids]


def register(tx: RepositoryTransaction, graphs: Mapping[str, Graph]) -> None:
    """Record a starting worker's jobs, so that a process without their code can launch them by name."""
    for name in sorted(graphs):
        latest = {"definition_id": save(tx.connection, graphs[name]), "registered_at": now()}
        upsert(tx.connection, jobs, {"name": name}, latest, **latest)


def registered(repository: Repository, name: str) -> Graph | None:
    with repository.read() as connection:
        definition_id = connection.scalar(sa.select(jobs.c.definition_id).where(jobs.c.name == name))
        return None if definition_id is None else load(repository, connection, definition_id)


def all_registered(repository: Repository) -> dict[str, Graph]:
    with repository.read() as connection:
        rows = connection.execute(sa.select(jobs.c.name, jobs.c.definition_id)).all()
        return {name: load(repository, connection, definition_id) for name, definition_id in rows}


def registered_names(repository: Repository) -> list[str]:
    with repository.read() as connection:
        return list(connection.scalars(sa.select(jobs.c.name).order_by(jobs.c.name)))


def _decode(text: str) -> Graph:
    graph = _FORMAT.open(json.loads(text))
    return cast(Graph, graph | {"params": codec.loads(graph["params"])})
