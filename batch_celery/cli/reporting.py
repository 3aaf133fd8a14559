"""`show`, `list`, `jobs`, `graph` and `nodes`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from batch_celery.cli import documents, mermaid, views
from batch_celery.cli.output import duration, line, moment, status, table
from batch_celery.cli.session import Session, command, execution_argument
from batch_celery.engine import definitions
from batch_celery.model.param_words import parse_params
from batch_celery.model.status import Status
from batch_celery.queries import summaries


@command("show")
@execution_argument
@click.option("--partitions", is_flag=True, help="List each partition.")
@click.option("--traceback", is_flag=True, help="Give the traceback of each failure.")
def show_command(session: Session, execution_id: int, partitions: bool, traceback: bool) -> None:
    """Describe an execution: steps or members, counts and errors."""
    found = session.read(lambda: session.batch.execution(execution_id))
    document = session.read(lambda: documents.execution(session, found, partitions=partitions))
    title, *rest = views.execution(session, document, tracebacks=traceback)
    session.out.result(document, [title, *views.details(document), *rest])


@command("list")
@click.argument("job", required=False)
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([each.value for each in Status], case_sensitive=False),
    help="Only this status. May be repeated.",
)
@click.option("--param", "words", multiple=True, metavar="KEY=VALUE", help="Only with this parameter. May be repeated.")
@click.option("--since", metavar="TIME", help="Only those launched on or after this day or time, such as 2026-03-02.")
@click.option("--until", metavar="TIME", help="Only those launched up to the end of this day, or before this time.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=20, show_default=True, metavar="N")
@click.option("--before", type=click.IntRange(1, 2**63 - 1), metavar="ID", help="Only executions older than this one.")
def list_command(
    session: Session,
    job: str | None,
    statuses: Sequence[str],
    words: Sequence[str],
    since: str | None,
    until: str | None,
    limit: int,
    before: int | None,
) -> None:
    """List executions, newest first."""
    params = parse_params(words)
    session.read(lambda: session.check_history_of(job))
    executions = session.read(
        lambda: session.batch.executions(
            job, status=statuses, params=params, since=since, until=until, before=before, limit=limit + 1
        )
    )
    records = [each.record for each in executions[:limit]]
    listed = session.read(lambda: summaries.summarise(session.batch.repository, records))
    found = [documents.listed(each) for each in listed]
    rows = (
        [
            str(each.record.id),
            each.record.job_name,
            status(each.record.status, each.record.exit_code)
            + line(f", {each.skipped:,} skipped" if each.skipped else "", "yellow")
            + line(f", restarted as {each.restart.id}" if each.restart else "", "dim"),
            moment(each.record.created_at),
            duration(document["seconds"]),
            views.pairs(each.params),
        ]
        for each, document in zip(listed, found, strict=True)
    )
    headings = [">ID", "Job", "Status", "Launched", ">Time", "Parameters"]
    session.out.result(found, [table(headings, rows) if found else "No executions."])
    if len(executions) > limit:
        session.out.say(f"There are more than these {limit:,}. Raise --limit, or go on with --before {records[-1].id}.")


@command("jobs")
def jobs_command(session: Session) -> None:
    """List the jobs and their parameters."""
    batch, found, rows = session.batch, [], []
    for name in sorted({*batch.jobs, *session.read(lambda: definitions.registered_names(batch.repository))}):
        graph = documents.graph(session.graph(name))
        steps = [step for step, spec in graph["steps"].items() if spec["kind"] != "listener"]
        facts = {"params": graph["params"], "restartable": graph["restartable"], "defined_here": name in batch.jobs}
        found.append({"name": name, "steps": steps, **facts})
        rows.append([name, len(steps), _usage(graph["params"])])
    empty = "No jobs. Define one with batch.job(), in a module that the app imports or includes."
    session.out.result(found, [table(["Job", ">Steps", "Parameters"], rows) if rows else empty])


@command("graph")
@click.argument("job")
def graph_command(session: Session, job: str) -> None:
    """Draw a job's flow, or a pipeline, in Mermaid."""
    graph = session.graph(job)
    drawing = mermaid.draw(graph)
    session.out.result({"job": job, "mermaid": drawing, "graph": documents.graph(graph)}, [drawing])


@command("nodes")
def nodes_command(session: Session) -> None:
    """List the workers, with their status and load."""
    nodes = session.read(session.batch.nodes)
    rows = (
        [
            node.name,
            status(node.status),
            f"{node.busy}/{node.slots}" + (f", {node.load - node.busy:,} placed" if node.load > node.busy else ""),
            f"{duration(node.silent_for)} ago",
            ", ".join(node.queues),
            ", ".join(node.jobs),
        ]
        for node in nodes
    )
    empty = f"No worker is running on this database. Start one: {session.celery('worker')}"
    headings = ["Node", "Status", ">Load", ">Heartbeat", "Queues", "Jobs"]
    session.out.result([asdict(node) for node in nodes], [table(headings, rows) if nodes else empty])


def _usage(params: dict[str, Any] | None) -> str:
    if params is None:
        return "any"
    required = [f"{name}={field['type'].upper()}" for name, field in params.items() if not _has_default(field)]
    optional = [
        f"[{name}={field['type'].upper()}]"
        if field.get("default") is None
        else f"[{views.pairs({name: field['default']})}]"
        for name, field in params.items()
        if _has_default(field)
    ]
    return " ".join(required + optional)


def _has_default(field: dict[str, Any]) -> bool:
    return "default" in field or "computed" in field
