"""How a `WaitForFile` ends when it has nothing to load."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from batch_celery.engine.loaded_files import Taker
from batch_celery.errors import InputError
from batch_celery.model.graph import Graph, Transition
from batch_celery.model.patterns import matches
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.runtime.claim import ClaimedUnit
from batch_celery.runtime.conclusions import End

NO_FILE = "NO_FILE"
NO_FOLDER = "NO_FOLDER"
STILL_GROWING = "STILL_GROWING"
ALREADY_LOADED = "ALREADY_LOADED"
LOAD_UNFINISHED = "LOAD_UNFINISHED"

_UNFINISHED = (Status.FAILED, Status.STOPPED, Status.ABANDONED)


class Verdict(NamedTuple):
    exit_code: str
    problem: str
    remedy: str


def name_files(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if names[1:] else "")


def no_file(path: str) -> Verdict:
    return Verdict(NO_FILE, f"{path} has not arrived in time.", "Restart the job to wait again.")


def no_folder(folder: str) -> Verdict:
    problem = f"The folder {folder} does not exist, or this worker cannot read it."
    return Verdict(NO_FOLDER, problem, "Check its spelling, its rights and that it is mounted, and restart the job.")


def still_growing(what: str) -> Verdict:
    return Verdict(STILL_GROWING, f"{what} kept changing after the time-out.", "Restart the job to wait again.")


def taken(job_name: str, takers: Mapping[str, Taker]) -> Verdict:
    """For files whose content other instances took. One that was not loaded in full matters most."""
    name, taker = max(takers.items(), key=lambda pair: pair[1].status in _UNFINISHED)
    who = "an execution that is now purged" if taker.execution_id is None else f"execution {taker.execution_id}"
    holds = f"{name} holds what {who} of job {job_name!r}"
    where = "" if taker.name == name else f" from {taker.name}"
    if taker.status not in _UNFINISHED:
        verb = "is loading" if taker.status.is_running else "loaded"
        remedy = "Restart the job once the right file is there. To load the same content twice, use allow_loaded=True."
        return Verdict(ALREADY_LOADED, f"{holds} {verb}{where}.", remedy)
    anew = "copy the file there again or touch it, and restart this job."
    if taker.status is Status.ABANDONED:
        remedy = f"Remove the file. Or undo what that execution wrote, {anew}"
    else:
        remedy = f"Restart that execution. Or undo what it wrote, abandon it, {anew}"
    return Verdict(LOAD_UNFINISHED, f"{holds} began to load{where}, and that one is {taker.status}.", remedy)


def with_cause(verdict: Verdict, sent_again: Sequence[str]) -> Verdict:
    """Add whether the sender repeated itself or sent nothing. ALREADY_LOADED stands for both."""
    if verdict.exit_code != ALREADY_LOADED:
        return verdict
    cause = f"What has just arrived is not new: {name_files(sent_again)}" if sent_again else "No new file has arrived"
    return verdict._replace(problem=f"{verdict.problem} {cause}.")


def conclude(claim: ClaimedUnit, verdict: Verdict) -> End:
    """Fail, unless the flow routes on the exit code. A sequence would otherwise go on to load nothing."""
    name, code = claim.unit.step_name, verdict.exit_code
    routes = _routes(claim.job.graph, name, code)
    if None in routes:
        raise InputError(
            f"{verdict.problem} {verdict.remedy} If this is normal, route on it: "
            f'Flow(step).on(step, {{"COMPLETED": ..., "{code}": end()}}).'
        )
    if all(route is not None and route["then"] in ("to", "end") for route in routes):
        claim.ctx.log.info("%s", verdict.problem)
        return End(Outcome(Status.COMPLETED, code))
    # The job can be restarted after this, and a restart would pass over a step that has completed.
    failure = Failure.of(InputError(f"{verdict.problem} {verdict.remedy}"), name, claim.unit.partition_name)
    return End(Outcome(Status.FAILED, code, failure))


def _routes(graph: Graph, step_name: str, code: str) -> list[Transition | None]:
    """At each of the step's places, the transition that is meant for the exit code. `*` is not."""
    places = [flow["nodes"][step_name].get("on", ()) for flow in graph["flows"] if step_name in flow["nodes"]]
    first = [next((each for each in place if matches(each["pattern"], code)), None) for place in places]
    return [None if each is None or matches(each["pattern"], Status.COMPLETED) else each for each in first]
