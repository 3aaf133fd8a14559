"""The version of a job that the workers would run. Flower may hold an older one, or none."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from batch_celery.api.batch import BaseBatch
from batch_celery.api.job import Job
from batch_celery.engine import definitions
from batch_celery.engine.versions import has_version
from batch_celery.model import codec
from batch_celery.model.graph import Graph
from batch_celery.model.nodes import Node
from batch_celery.model.params import ParamsModel


class Version(NamedTuple):
    graph: Graph
    params: ParamsModel
    has_validators: bool
    """False if `params` only stands in for the workers' model. They then check the values again."""


def find(batch: BaseBatch, name: str, fallback: Graph | None = None) -> Version:
    job = batch.jobs.get(name)
    graph = choose(name, definitions.registered(batch.repository, name), job, batch.nodes()) or fallback
    if graph is None:
        raise batch.no_such_job(name)
    if job and _parameters(job.graph) == _parameters(graph):
        return Version(graph, job.params, True)
    model = ParamsModel.from_description(name, graph["params"], graph.get("files"))
    return Version(graph, model, graph["params"] is None)


def choose(name: str, registered: Graph | None, job: Job | None, nodes: Sequence[Node]) -> Graph | None:
    """The one that a worker registered last, unless that worker has gone and the others have Flower's."""
    own = job.graph if job else None
    graphs = [graph for graph in (registered, own) if graph is not None]
    workers = [node for node in nodes if node.is_worker and name in node.jobs]
    held = (graph for graph in graphs if any(has_version(node, name, graph) for node in workers))
    return next(held, registered or own)


def _parameters(graph: Graph) -> str:
    """As they are stored. A type's name may quote a validator, whose address differs from process to process."""
    return re.sub(" at 0x[0-9a-f]+", "", codec.dumps([graph["params"], graph.get("files")]))
