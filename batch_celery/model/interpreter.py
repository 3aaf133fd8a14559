"""Walks a job's graph. Pure: a position and an event go in, and the actions to take come out.

A *lane* is one path of control through one flow. It stands at one element at a time. An embedded flow, each branch of
a split and a failure handler get an inner lane, and the outer lane waits for them.

A *scope* is the job or one flow step. It collects the exit codes of its lanes. An *abort* finishes a lane without
following any transition, and the outer lanes too, up to the scope.
"""

from collections import deque
from dataclasses import dataclass

from batch_celery.model.graph import Graph, GraphElement, Transition, in_parallel
from batch_celery.model.patterns import matches
from batch_celery.model.position import Lane, Position, Result, StepRecord
from batch_celery.model.status import NOOP, Status, combine, worst

JOB = "job"
"""The scope of the job's own flow."""


@dataclass(frozen=True)
class Start:
    lane: str
    name: str
    previous: str | None
    start: int = 0
    visit: int = 0
    resumes: bool = False


@dataclass(frozen=True)
class Abandon:
    name: str
    start: int


@dataclass(frozen=True)
class Finish:
    scope: str
    status: Status
    exit_code: str
    result: Result


Action = Start | Abandon | Finish


class Walk:
    """Applies events to `position`, in place, and collects `actions`. While `stopping`, nothing new starts."""

    def __init__(self, graph: Graph, position: Position, *, stopping: bool = False) -> None:
        self.graph, self.position, self.stopping = graph, position, stopping
        self.lanes, self.steps = position["lanes"], position["steps"]
        self.actions: list[Action] = []
        self._moving: deque[str] = deque()
        """Lanes to go on with. Recursion could overflow, because a restart may pass any number of finished splits."""

    def begin(self, scope: str = JOB, outer: str | None = None) -> None:
        """Enter the job's flow, or that of the flow step at which the lane `outer` stands."""
        self.position["endings"][scope] = {}
        lane = Lane(scope=scope, flow=0, node="", parent=None, previous=None, last=None, handler=False)
        if outer is not None:
            around = self.lanes[outer]
            lane["flow"] = self.graph["steps"][around["node"]]["flow"]
            lane["last"], lane["handler"] = around["last"], around["handler"]
        self._moving.append(self._add_lane(lane))
        self._move()

    def ended(self, lane_id: str, status: Status, exit_code: str, *, lost: bool = False, began: bool = True) -> None:
        """The step or decider at which a lane stands has ended."""
        lane = self.lanes[lane_id]
        name = lane["node"]
        is_step = self._element(lane)["kind"] == "step"
        if is_step:
            self.steps[name]["status"], self.steps[name]["exit_code"] = status.value, exit_code
            self.steps[name]["unused"] += not began
            lane["previous"] = lane["last"] = name
        if status is Status.STOPPED or (status is Status.FAILED and not is_step):
            self._finish(lane_id, Result(status=status, aborted=True, cause=name, lost=lost))
        elif self._route(lane_id, exit_code, Result(status=status, cause=self._failed(lane), lost=lost), ran=is_step):
            self._moving.append(lane_id)
        self._move()

    def note_exit_code(self, lane_id: str, status: Status, exit_code: str) -> None:
        """Have the lane's scope take this exit code, if it finishes with this status."""
        noted = self.position["endings"][self.lanes[lane_id]["scope"]]
        noted[status] = combine(noted[status], exit_code) if status in noted else exit_code

    def ask(self, name: str, lane_id: str = "", previous: str | None = None) -> None:
        """Call a decider or a job listener. They have no history, so every call is a visit of its own."""
        self.position["questions"] += 1
        self.actions.append(Start(lane_id, name, previous, visit=self.position["questions"]))

    def _move(self) -> None:
        while self._moving:
            self._enter(self._moving.popleft())

    def _element(self, lane: Lane) -> GraphElement:
        return self.graph["flows"][lane["flow"]]["nodes"][lane["node"]]

    def _add_lane(self, lane: Lane) -> str:
        self.position["lane_count"] += 1
        lane_id = str(self.position["lane_count"])
        lane["node"] = self.graph["flows"][lane["flow"]]["start"]
        self.lanes[lane_id] = lane
        return lane_id

    def _failed(self, lane: Lane) -> str | None:
        name = lane["previous"]
        return name if name is not None and self.steps[name]["status"] == Status.FAILED else None

    def _abandon_previous(self, lane: Lane) -> None:
        if (name := self._failed(lane)) is not None:
            self.steps[name]["status"] = Status.ABANDONED.value
            self.actions.append(Abandon(name, self.steps[name]["starts"]))

    def _enter(self, lane_id: str) -> None:
        """Go on from the lane's element until something must run or the lane finishes."""
        lane = self.lanes[lane_id]
        while True:
            name, element = lane["node"], self._element(lane)
            if self.stopping:
                return self._finish(lane_id, Result(status=Status.STOPPED, aborted=True))
            if element["kind"] == "decider":
                return self.ask(name, lane_id, lane["last"])
            if element["kind"] != "step":
                return self._fork(lane_id, element["flows"], previous=lane["previous"], handler=lane["handler"])
            self._abandon_previous(lane)
            self.position["reached"] += 1
            if (record := self._done(lane, name)) is None:
                return self._start(lane_id, name)
            record["run"], record["order"] = self.position["run"], self.position["reached"]
            lane["previous"], lane["last"] = None, name
            if not self._route(lane_id, record["exit_code"], Result(status=record["status"])):
                return None

    def _done(self, lane: Lane, name: str) -> StepRecord | None:
        """The earlier execution that lets a restart pass over this step, if there is one."""
        latest = self.steps.get(name)
        # Running as a failure handler does not count as running in the step's ordinary place.
        record = latest.get("before_handling", latest) if latest else None
        # A failure handler runs for every failure. A step that this run has already reached is in a loop, and runs too.
        if record is None or lane["handler"] or record["run"] == self.position["run"] or "stale" in record:
            return None
        repeats = self.graph["steps"][name].get("allow_start_if_complete", False)
        done = record["status"] == Status.ABANDONED or (record["status"] == Status.COMPLETED and not repeats)
        return record if done else None

    def _start(self, lane_id: str, name: str) -> None:
        record = self.steps.get(name)
        starts, unused, visit = (record["starts"], record["unused"], record["visit"]) if record else (0, 0, 0)
        limit = self.graph["steps"][name].get("start_limit")
        if limit is not None and starts - unused >= limit:
            message = (
                f"Step {name!r} has been started {starts - unused} times in this instance, which is its start_limit. "
                "Raise the limit and restart. A new instance would run the completed steps again too."
            )
            return self._abort(lane_id, "StartLimitExceeded", message)
        # A loop back to a failed step also resumes it: starting afresh would write its committed rows again.
        resumes = record is not None and record["status"] not in (Status.COMPLETED, Status.STARTED)
        visit += not resumes
        run, order = self.position["run"], self.position["reached"]
        if record is not None and record["run"] == run and "stale" not in record and not self.lanes[lane_id]["handler"]:
            self._begin_pass(name, record)
        self.steps[name] = StepRecord(
            status="STARTED", exit_code="", starts=starts + 1, unused=unused, visit=visit, run=run, order=order
        )
        if self.lanes[lane_id]["handler"] and (record is None or not resumes or "before_handling" in record):
            self.steps[name]["before_handling"] = record.get("before_handling", record) if record else None
        self.position["worked"] = True
        return self.actions.append(Start(lane_id, name, self.lanes[lane_id]["last"], starts + 1, visit, resumes))

    def _begin_pass(self, name: str, first: StepRecord) -> None:
        """A loop has come back to a step. Mark the later steps as stale, so that a restart runs them in this pass."""
        specs = self.graph["steps"]
        for other, record in self.steps.items():
            later = record["run"] == first["run"] and record["order"] > first["order"]
            if later and not in_parallel(specs[other], specs[name]):
                record["stale"] = first["run"]

    def _fork(self, lane_id: str, flows: list[int], *, previous: str | None, handler: bool) -> None:
        lane = self.lanes[lane_id]
        lane["open"], lane["results"] = len(flows), {}
        scope, last = lane["scope"], lane["last"]
        for flow in flows:
            inner = Lane(scope=scope, flow=flow, node="", parent=lane_id, previous=previous, last=last, handler=handler)
            self._moving.append(self._add_lane(inner))

    def _route(self, lane_id: str, code: str, source: Result, *, ran: bool = False) -> bool:
        """Follow the way out of the lane's element. True if the lane now stands at another element."""
        lane = self.lanes[lane_id]
        element = self._element(lane)
        if "on" in element:
            taken = next((each for each in element["on"] if matches(each["pattern"], code)), None)
        elif code == Status.FAILED or (element["kind"] == "step" and source["status"] != Status.COMPLETED):
            taken = Transition(pattern="", then="fail")
        elif "next" in element:
            taken = Transition(pattern="", then="to", node=element["next"])
        else:
            taken = Transition(pattern="", then="end")

        if source.get("lost") and (taken is None or taken["then"] != "fail"):
            self._finish(lane_id, {**source, "status": Status.FAILED, "aborted": True})
        elif taken is None:
            patterns = ", ".join(repr(each["pattern"]) for each in element["on"])
            message = (
                f"{lane['node']!r} ended with the exit code {code!r}, which none of its transitions match "
                f"({patterns}). Add a transition for it."
            )
            self._abort(lane_id, "NoTransition", message, source.get("cause"))
        elif taken["then"] == "to" or (taken["then"] == "stop" and self._passes(lane, taken, ran=ran)):
            lane["node"] = taken["node"]
            return True
        else:
            self._end(lane_id, taken, source)
        return False

    def _passes(self, lane: Lane, stop: Transition, *, ran: bool) -> bool:
        """Whether a `stop` lets this run through, because it already halted an earlier one."""
        key, run = f"{lane['node']} on {stop.get('same_as', stop['pattern'])}", self.position["run"]
        at_source = stop["node"] == lane["node"]
        halted_before = self.position["halted"].setdefault(key, run) < run
        if halted_before and key not in self.position["passed"] and not (at_source and ran):
            self.position["passed"].append(key)
            return True
        if not at_source and lane["previous"] == lane["node"]:
            self._abandon_previous(lane)
        return False

    def _end(self, lane_id: str, ending: Transition, source: Result) -> None:
        lane = self.lanes[lane_id]
        status = {"end": Status.COMPLETED, "fail": Status.FAILED, "stop": Status.STOPPED}[ending["then"]]
        if "exit_code" in ending and not self._under_handler(lane):
            self.note_exit_code(lane_id, status, combine(status, ending["exit_code"]))
        result: Result = {**source, "status": status} if status is Status.FAILED else {"status": status}
        if "after" in ending:
            lane["failing"] = result
            self._fork(lane_id, [ending["after"]], previous=None, handler=True)
        else:
            self._finish(lane_id, result)

    def _under_handler(self, lane: Lane) -> bool:
        """Whether the lane's endings belong to a failure handler, rather than to a flow step inside one."""
        parent = lane["parent"]
        return parent is not None and ("failing" in self.lanes[parent] or self._under_handler(self.lanes[parent]))

    def _abort(self, lane_id: str, kind: str, message: str, cause: str | None = None) -> None:
        self._finish(lane_id, Result(status=Status.FAILED, aborted=True, cause=cause, problem=[kind, message]))

    def _finish(self, lane_id: str, result: Result) -> None:
        lane = self.lanes.pop(lane_id)
        if lane["parent"] is None:
            return self._finish_scope(lane["scope"], result)
        outer = self.lanes[lane["parent"]]
        outer["results"][lane_id] = result
        outer["open"] -= 1
        if outer["open"]:
            return None
        if "failing" in outer:
            return self._finish(lane["parent"], outer["failing"])
        merged = _merge([outer["results"][inner] for inner in sorted(outer["results"], key=int)])
        outer["previous"], outer["last"] = None, lane["last"] if len(outer["results"]) == 1 else None
        if merged.get("aborted") or merged["status"] == Status.STOPPED:
            return self._finish(lane["parent"], merged)
        if self._route(lane["parent"], merged["status"], merged):
            self._moving.append(lane["parent"])
        return None

    def _finish_scope(self, scope: str, result: Result) -> None:
        status, noted = Status(result["status"]), self.position["endings"].pop(scope)
        exit_code = status.value if result.get("aborted") else noted.get(status, status.value)
        if scope == JOB and not self.position["worked"] and status is not Status.FAILED:
            exit_code = combine(exit_code, NOOP)
        if scope == JOB and not (self.stopping or result.get("lost")):
            # The flow has ended by itself. As in Spring Batch, a step's latest execution now counts, whatever its pass.
            for record in self.steps.values():
                if record.get("stale") == self.position["run"]:
                    del record["stale"]
        self.actions.append(Finish(scope, status, exit_code, result))


def _merge(results: list[Result]) -> Result:
    """One result for a split. `results` are in the order in which the branches were defined."""
    # The first abort decides, as in Spring Batch, except that a lost owner always fails the job.
    aborts = sorted((each for each in results if each.get("aborted")), key=lambda each: not each.get("lost"))
    status = worst(result["status"] for result in results)
    chosen = max(results, key=lambda each: (each["status"] == status, each.get("lost", False), bool(each.get("cause"))))
    return {**(aborts[0] if aborts else chosen), "lost": any(result.get("lost") for result in results)}
