"""Works out the state of one dependency. For an external one, that starts with finding the run that it means."""

from datetime import timedelta
from typing import Any

from batch_celery.pipelines.definition.declared_states import undeclared
from batch_celery.pipelines.definition.plan import DependencySpec
from batch_celery.pipelines.rules import deadlocks
from batch_celery.pipelines.rules.environment import Candidate, Environment, MemberError
from batch_celery.pipelines.rules.records import DependencyRecord, DependencyState, MemberRecord, MemberState
from batch_celery.pipelines.rules.run_state import RunState

DependencyStatus = tuple[DependencyState, str | None]
"""A state and the reason for it."""


class DependencyChecker:
    def __init__(self, run: RunState, environment: Environment) -> None:
        self.run, self.environment = run, environment
        self.may_deadlock = False
        """A member now waits for something new, which may have completed a cycle of runs that wait for each other."""

    def update(self, dependency: DependencyRecord) -> bool:
        """Bring a dependency up to date with what it requires. True if its state has changed."""
        before = dependency.state
        try:
            if dependency.external:
                status = self._search(dependency)
            else:
                assert dependency.required_id is not None
                status = self._status_of(dependency, self.run.members[dependency.required_id])
        except MemberError as error:
            status = DependencyState.BROKEN, str(error)
        self.run.set_status(dependency, *status)
        return dependency.state is not before

    def _status_of(self, dependency: DependencyRecord, required: MemberRecord) -> DependencyStatus:
        spec = self.run.spec(dependency)
        own = spec["wait"] == "job_final" and required.kind == "job"
        if (required.own.final_at is None) if own else (required.state is not MemberState.FINAL):
            if required.state is MemberState.CANCELLED:
                return DependencyState.CANCELLED, "it was cancelled"
            # An external run is not shown among this pipeline's members, so the reason says if it is stuck.
            ended = required.own.state if dependency.external and not required.children.open else None
            return DependencyState.OPEN, ended and f"it has ended {ended} and is not final"
        state = required.own.state if own else required.exit_state
        if not self._allows(dependency, "when", required, state):
            return DependencyState.FAILED, f"it ended {state}, but the condition said no"
        states = required.with_extras(str(state), alone=own) if spec["states"] else [str(state)]
        reason = f"it ended {' and '.join(states)}"
        # A member can end in several states at once. states=["COMPLETED", "SKIPS"] lists the warnings to tolerate, so
        # all of its states must be there. states=["SKIPS"] lists a warning to act on, so one is enough.
        enough = all if required.profile.clean in spec["states"] else any
        selected = {each: _selects(spec, required, each) for each in states}
        if not enough(selected.values()):
            return DependencyState.FAILED, reason
        if not enough(self._allows(dependency, f"state {each}", required, each) for each in states if selected[each]):
            return DependencyState.FAILED, f"{reason}, but the condition on that state said no"
        return DependencyState.FULFILLED, reason

    def _allows(self, dependency: DependencyRecord, role: str, subject: MemberRecord, state: str | None) -> bool:
        spec, dependent = self.run.spec(dependency), self.run.members[dependency.member_id]
        key = (dependent.key, spec["name"], role)
        return role not in spec["conditions"] or self.environment.user_code.ask(key, subject, state, dependent)

    def _search(self, dependency: DependencyRecord) -> DependencyStatus:
        spec, (found, passed_over) = self.run.spec(dependency), self._latest(dependency)
        self._bind(dependency, found)
        if found is None and passed_over is not None and spec["unresolved"] in ("defer", "error"):
            raise MemberError(
                f"the only such run is {passed_over.description}, which waits for this one. To let this one go first, "
                f'ignore the dependency {spec["name"]!r}, or give it unresolved="ignore"'
            )
        if found is None:
            optional = spec["unresolved"] == "defer_ignore"
            return DependencyState.OPTIONAL if optional else DependencyState.DEFERRED, "there is no such run"
        if found.member.error is not None and found.member.id < 0:
            raise MemberError(found.member.error)
        status = self._status_of(dependency, found.member)
        if status[0] is DependencyState.FAILED and spec["states"]:
            # A mistyped state could not be refused at definition if the job was known only by its name.
            known = self.environment.states(spec, found) | {str(found.member.exit_state)}
            if unknown := [state for state in spec["states"] if state not in known]:
                raise MemberError(f"it is to end {unknown[0]!r}, {undeclared(unknown[0], known)}")
        return status

    def _bind(self, dependency: DependencyRecord, found: Candidate | None) -> None:
        place = (found.pipeline_id, found.member_id) if found else (None, None)
        if found is not None and found.description != dependency.found:
            self.environment.keep(found)
        if found is not None and found.member_id is not None and not found.member.state.is_closed:
            self.may_deadlock |= place != (dependency.found_pipeline_id, dependency.found_member_id)
        dependency.found, dependency.found_execution_id = (
            found and found.description,
            found and found.member.execution_id,
        )
        dependency.found_pipeline_id, dependency.found_member_id = place

    def _latest(self, dependency: DependencyRecord) -> tuple[Candidate | None, Candidate | None]:
        """The run that a dependency means, and the last run that was passed over because it waits for this pipeline."""
        spec, passed_over, behind = self.run.spec(dependency), None, set[str]()
        since = None if spec["within"] is None else self.environment.now - timedelta(seconds=spec["within"])
        for candidate in self.environment.candidates(spec, since, self._to_match(dependency)):
            member = candidate.member
            final_at = member.own.final_at if spec["wait"] == "job_final" and member.kind == "job" else member.closed_at
            if since is not None and final_at is not None and final_at < since:
                continue
            if candidate.unsure or self._allows(dependency, "where", member, member.exit_state):
                if not deadlocks.gives_way(self.run, self.environment, dependency, candidate, behind):
                    return candidate, passed_over
                passed_over = candidate
        return None, passed_over

    def _to_match(self, dependency: DependencyRecord) -> dict[str, Any]:
        """The parameters that an external run must share with the dependent."""
        spec, member = self.run.spec(dependency), self.run.members[dependency.member_id]
        if not spec.get("implied"):
            params = self.environment.user_code.typed(member) if spec["same"] else {}
            if missing := [name for name in spec["same"] if name not in params]:
                raise MemberError(
                    f"It needs the same {missing[0]!r} as {dependency.target!r}, but has no such parameter itself."
                )
            return {name: params[name] for name in spec["same"]}
        graph, (declared, inherited) = (
            self.environment.graph_of(dependency.target),
            self.environment.user_code.identifying(member),
        )
        if graph is not None and graph["params"] is not None:
            theirs = {name for name, field in graph["params"].items() if field["identifying"]}
            declared, inherited = ({k: v for k, v in each.items() if k in theirs} for each in (declared, inherited))
        # If the job itself takes none of them, match on those that it inherits, such as its pipeline's day.
        values = declared or inherited
        dependency.same = {name: f"{value!s:.200}" for name, value in values.items()}
        return values


def _selects(spec: DependencySpec, required: MemberRecord, state: str) -> bool:
    if spec["select"] == "final":
        return not spec["states"] or state in spec["states"]
    if spec["select"] == "default":
        return state in required.profile.dependency_defaults
    return (state == required.profile.unreachable) == (spec["select"] == "unreachable")
