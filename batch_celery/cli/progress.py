"""A running execution: bars on a terminal, plain lines in a log."""

import time
from collections.abc import Iterator

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from batch_celery.api.execution import Execution
from batch_celery.cli import documents, views
from batch_celery.cli.documents import Document
from batch_celery.cli.output import Output, duration, line, status, time_of_day
from batch_celery.model.raising import contextmanager
from batch_celery.model.status import Status
from batch_celery.pipelines import PipelineExecution

_LOG_INTERVAL = 10.0
_BAR_WIDTH = 20


class Progress:
    def __init__(self, out: Output, live: Live | None) -> None:
        self._out, self._live = out, live
        self._steps: dict[int, Document] = {}
        self._logged: dict[int, tuple[Status, float]] = {}
        self._states: dict[str, str] = {}
        self._spinner = Spinner("dots", style="cyan")

    def update(self, execution: Execution) -> None:
        if (pipeline := PipelineExecution.of(execution)) is not None:
            # Until a worker opens a restart, the members are as the execution before has left them.
            members = [] if execution.status is Status.STARTING else pipeline.members[1:]
            return self._update_members([documents.member(each) for each in members])
        for step in execution.steps:
            known = self._steps.get(step.id)
            if known is None or known["status"].is_running:
                self._steps[step.id] = documents.step(step)
                if self._live is None:
                    self._log(step.id)
        if self._live is not None:
            self._live.update(self._bars(), refresh=True)
        return None

    def _update_members(self, members: list[Document]) -> None:
        for member in members:
            state = views.member_state(member).plain
            if self._live is None and self._states.get(member["path"], "WAITING") != state:
                self._out.say(line(f"{time_of_day()} {member['path']}: {state}"))
            self._states[member["path"]] = state
        if self._live is not None:
            grid = Table.grid(padding=(0, 1))
            done = sum(member["state"].is_closed for member in members)
            bar = ProgressBar(len(members) or 1, done, _BAR_WIDTH, complete_style="cyan", finished_style="green")
            grid.add_row(self._spinner, Text(f"{done:,}/{len(members):,} members"), bar)
            active = [each for each in members if each["kind"] == "job" and not each["state"].is_closed]
            active.sort(key=lambda member: member["state"] == "WAITING")
            for member in active[: max(1, self._out.console.height - 3)]:
                grid.add_row("", line(member["path"]), views.member_state(member))
            self._live.update(grid, refresh=True)

    def _log(self, step_id: int) -> None:
        step, now = self._steps[step_id], time.monotonic()
        was, when = self._logged.get(step_id, (Status.STARTING, now))
        if step["status"] != was or (was is not Status.STARTING and now - when >= _LOG_INTERVAL):
            self._logged[step_id] = step["status"], now
            share = views.share_done(step) if step["status"].is_running and step["progress"] else ""
            facts = [status(step["status"], step["exit_code"]).plain, share, views.partitions_done(step), _counts(step)]
            facts.append(views.time_left(step))
            self._out.say(line(f"{time_of_day()} {step['name']}: {', '.join(filter(None, facts))}"))

    def _bars(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        for justify in ("left", "left", "left", "right", "right"):
            grid.add_column(justify=justify, no_wrap=True)
        grid.add_column(overflow="ellipsis")
        # If the steps do not all fit on the screen, keep the running ones.
        room = max(1, self._out.console.height - 2)
        kept = sorted(self._steps, key=lambda key: (self._steps[key]["status"].is_running, key))[-room:]
        for key in sorted(kept):
            grid.add_row(*self._row(self._steps[key]))
        return grid

    def _row(self, step: Document) -> list[RenderableType]:
        state, share = step["status"], step["progress"]
        marks = {Status.COMPLETED: Text("✓", "green"), Status.FAILED: Text("✗", "red")}
        mark = self._spinner if state.is_running else marks.get(state, Text("■", "yellow"))
        unknown = share is None and state is Status.STARTED
        bar = ProgressBar(1, share or 0, _BAR_WIDTH, pulse=unknown, complete_style="cyan", finished_style="green")
        facts = (
            "queued" if state is Status.STARTING else ", ".join(filter(None, [views.time_left(step), _counts(step)]))
        )
        percent = views.share_done(step)
        return [mark, line(step["name"]), bar, Text(percent), Text(duration(step["seconds"]), "dim"), Text(facts)]


@contextmanager
def showing(out: Output) -> Iterator[Progress]:
    if not out.console.is_interactive:
        yield Progress(out, None)
        return
    with Live(console=out.console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:
        yield Progress(out, live)


def _counts(step: Document) -> str:
    totals = step["totals"]
    return ", ".join(f"{totals[name]:,} {name}" for name in ("written", "filtered", "skipped") if totals[name])
