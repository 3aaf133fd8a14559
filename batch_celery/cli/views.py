"""An execution, for people."""

from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.text import Text

from batch_celery.cli.documents import Document
from batch_celery.cli.output import duration, line, moment, plural, status, table, text
from batch_celery.cli.session import Session
from batch_celery.model.status import Status
from batch_celery.model.text import redact, storable, without_secrets

COUNTS = ("read", "written", "filtered", "skipped")
_VALUE_CHARACTERS = 200


def execution(session: Session, document: Document, *, tracebacks: bool = False) -> Iterator[RenderableType]:
    took = f" in {duration(document['seconds'])}" if document["ended_at"] and document["started_at"] else ""
    title = line(f"Execution {document['id']} of {document['job']}: ", "bold")
    yield Text.assemble(title, status(document["status"], document["exit_code"]), took)
    steps = [*document["earlier_steps"], *document["steps"]]
    if document["members"] is not None:
        yield from _members(document["members"][1:])
    elif steps:
        yield ""
        headings = ["Step", "Status", *(f">{name.title()}" for name in COUNTS), ">Time"]
        yield table(headings, (row for step in steps for row in _rows(step, document["id"])))
    for section in (_notes(document, steps), _errors(document, steps, tracebacks), _hints(session, document, steps)):
        if lines := list(section):
            yield ""
            yield from lines


def details(document: Document) -> Iterator[RenderableType]:
    yield line(f"Launched:   {moment(document['created_at'])}")
    if document["deadline"]:
        yield line(f"Deadline:   {moment(document['deadline'])}") + line(", missed" * document["late"], "red")
    for each in document["member_of"]:
        yield line(f"Member:     {each['path']} of {each['pipeline']}, execution {each['execution_id']}")
    if restart := document["restarted_as"]:
        yield line(f"Restarted:  now execution {restart['id']}, ") + status(restart["status"])
    if given := {name: value for name, value in document["params"].items() if value is not None}:
        yield line(f"Parameters: {pairs(given)}")


def pairs(values: Mapping[str, object]) -> str:
    shown = (
        f"{name}={storable(redact(str(value)), _VALUE_CHARACTERS)}" for name, value in without_secrets(values).items()
    )
    return " ".join(shown)


def partitions_done(step: Document) -> str:
    statuses = step["partition_statuses"]
    return f"{statuses.get(Status.COMPLETED, 0):,}/{plural(sum(statuses.values()), 'partition')}" if statuses else ""


def share_done(step: Document) -> str:
    """Rounded down, so that a step with work left never shows 100%."""
    return "" if step["progress"] is None else f"{int(step['progress'] * 100 + 1e-9)}%"


def time_left(step: Document) -> str:
    return "" if step["seconds_left"] is None else f"about {duration(step['seconds_left'])} left"


def member_state(member: Document) -> Text:
    return status(member["status"]) + line(", suspended" if member["suspended"] else "", "yellow")


def _members(members: list[Document]) -> Iterator[RenderableType]:
    def row(member: Document) -> list[object]:
        name = "  " * (member["depth"] - 1) + member["path"].removeprefix(f"{member['parent']}/")
        waits = [f"Waits for {'; for '.join(member['waiting_for']).rstrip('.')}."] if member["waiting_for"] else []
        execution_id = member["execution_id"] and str(member["execution_id"])
        return [
            name,
            member_state(member),
            execution_id,
            " ".join(filter(None, [*waits, member["failure"], member["note"]])),
        ]

    if members:
        yield ""
        yield table(["Member", "State", ">Execution", ""], map(row, members))


def _rows(step: Document, execution_id: int, indent: str = "") -> Iterator[list[object]]:
    name = line(indent + step["name"])
    if step["partition_statuses"] and step["status"] is not Status.COMPLETED:
        name.append(f" {partitions_done(step).split()[0]}", "dim")
    if step["child_id"]:
        name.append(f" (execution {step['child_id']})", "dim")
    counted = step["kind"] == "chunk" or any(step["totals"][count] for count in COUNTS)
    counts = [step["totals"][count] if counted else None for count in COUNTS]
    time = duration(step["seconds"]) if step["execution_id"] == execution_id else Text("earlier", "dim")
    state = line("LOST", "red") if step["lost"] else status(step["status"], step["exit_code"])
    if step["progress"] and step["status"] is not Status.COMPLETED:
        state = Text.assemble(state, (f" {share_done(step)}", "dim"))
    yield [name, state, *counts, time]
    for partition in step.get("partitions", ()):
        yield from _rows(partition, execution_id, "  ")


def _notes(document: Document, steps: list[Document]) -> Iterator[Text]:
    yield from (line(f"Step {step['name']!r} has {left}.") for step in steps if (left := time_left(step)))
    yield from map(line, document["remarks"])
    yield from _takeovers(document)
    if any(step["counts"] != step["totals"] for step in steps):
        now = document["counts"]
        yield text(f"Counts include earlier executions. This one read {now['read']:,} and wrote {now['written']:,}.")
    if state := {name: value for name, value in document["job_state"].items() if not isinstance(value, list | dict)}:
        yield Text("Job state", "bold")
        yield from (line(f"  {pairs({name: value})}") for name, value in state.items())
    members = document["members"] or []
    if members and members[0]["note"]:
        yield line(f"{document['job']}: {members[0]['note']}", "yellow")
    # The table already says what each member waits for.
    shown = tuple(f"{each['path']} {word}" for each in members[1:] for word in ("waits for ", "(execution "))
    yield from (line(sentence, "yellow") for sentence in document["waiting_for"] if not sentence.startswith(shown))


def _takeovers(document: Document) -> Iterator[Text]:
    for each in document["takeovers"]:
        where = f"Step {each['step']!r}" + ("" if each["partition"] is None else f", partition {each['partition']!r},")
        taken = f" {each['taken_by']} took over." if each["taken_by"] else ""
        yield line(f"{where} lost its owner at {moment(each['lost_at'])}: {each['reason'].rstrip('.')}.{taken}")
    if (earlier := document["takeover_count"] - len(document["takeovers"])) > 0:
        yield line(f"That happened {plural(earlier, 'more time')} before.")


def _errors(document: Document, steps: list[Document], tracebacks: bool) -> Iterator[Text]:
    found = [document["error"], *(step["error"] for step in steps), *document["listener_errors"]]
    found += [partition["error"] for step in steps for partition in step.get("partitions", ())]
    distinct = {(each["step"], each["partition"], each["message"]): each for each in found if each}
    for error in distinct.values():
        where = "The job" if error["step"] is None else f"Step {error['step']!r}"
        where += "" if error["partition"] is None else f", partition {error['partition']!r},"
        yield Text.assemble(line(f"{where} failed: ", "bold red"), _block(f"{error['type']}: {error['message']}"))
        if error["root_cause"]:
            yield Text.assemble(("Root cause: ", "bold red"), _block(error["root_cause"]))
        if tracebacks and error["traceback"]:
            yield _block("\n" + error["traceback"])


def _hints(session: Session, document: Document, steps: list[Document]) -> Iterator[Text]:
    def hint(label: str, name: str, *options: str) -> Text:
        return Text.assemble((f"{label}: ", "dim"), line(session.celery("batch", name, document["id"], *options)))

    if any(step["totals"]["skipped"] for step in steps):
        yield hint("Skipped items", "skips")
    failed = sum(step["partition_statuses"].get(Status.FAILED, 0) for step in steps if "partitions" not in step)
    if failed > 1:
        yield hint(f"The errors of all {failed:,} failed partitions", "show", "--partitions")
    if document["error"] and document["error"]["traceback"]:
        yield hint("Traceback", "show", "--traceback")
    if (
        document["status"] in (Status.FAILED, Status.STOPPED)
        and document["restartable"]
        and not document["restarted_as"]
    ):
        yield hint("To go on from here", "restart", *session.worker_option)


def _block(message: str) -> Text:
    return text(message.rstrip().replace("\n", "\n  "))
