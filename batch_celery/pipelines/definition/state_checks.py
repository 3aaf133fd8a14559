"""Refusing a definition that names an exit state which its member can never have."""

from collections.abc import Mapping

from batch_celery.model.jobs import JobDefinition
from batch_celery.pipelines.definition.compiler import Compiler
from batch_celery.pipelines.definition.cycles import edges
from batch_celery.pipelines.definition.declared_states import DeclaredStates, undeclared
from batch_celery.pipelines.definition.plan import ROOT, DependencySpec, Plan, parent_of
from batch_celery.pipelines.definition.profiles import DEFAULT_PROFILE, Profile, load_profile


def check(compiler: Compiler, jobs: Mapping[str, JobDefinition], plans: list[Plan]) -> None:
    """`jobs` and `plans` are those that the batch has so far."""
    plan = compiler.plan
    declared = DeclaredStates(lambda name: jobs[name].outline if name in jobs else None)
    for key, dependency, required in (edge for edge in edges(plan) if edge[1]["states"]):
        for other in required:
            known = declared.of_member(plan, other, alone=dependency["wait"] == "job_final").names
            _check_dependency(compiler, key, dependency, known, load_profile(plan[other]["profile"]))
        if dependency["search"] != "internal" and not required:
            # The states of a job that is not defined here are checked when a run of it is found.
            is_known = dependency["target"] in jobs
            known = declared.outside(dependency, [plan, *plans]) if is_known else declared.outside(dependency, [])
            known |= set() if is_known else set(filter(DEFAULT_PROFILE.knows, dependency["states"]))
            _check_dependency(compiler, key, dependency, known, load_profile(dependency["profile"]))
    for key, spec in plan.items():
        if spec["triggers"]:
            _check_triggers(compiler, key, declared)
        if spec["translate"] and key != ROOT:
            _check_translation(compiler, key, declared.of_member(plan, key).names)


def _check_dependency(
    compiler: Compiler, key: str, dependency: DependencySpec, known: set[str], profile: Profile
) -> None:
    for state in dependency["states"]:
        if state not in known:
            compiler.refuse(key, f"requires {dependency['target']!r} to end {state!r}, {undeclared(state, known)}")
        if profile.kind(state) not in (None, "final"):
            compiler.refuse(
                key,
                f"requires {dependency['target']!r} to end {state}, which is not a final state of its profile. "
                "To act on a failure, use a trigger, or a profile in which that state is final",
            )


def _check_triggers(compiler: Compiler, key: str, declared: DeclaredStates) -> None:
    plan, profile = compiler.plan, load_profile(compiler.plan[key]["profile"])
    known = declared.of_member(plan, key).names
    for trigger in plan[key]["triggers"]:
        for state in (each for each in trigger["on"] if each not in known):
            compiler.refuse(key, f"has a trigger on {state!r}, {undeclared(state, known)}")
        if trigger["child"] is None and any(profile.kind(each) != "restartable" for each in trigger["on"]):
            compiler.refuse(key, "has a Rerun, which is only for a job that ends in a restartable state")
        then, own = trigger["then"], declared.of_job(plan[key]["definition"], profile)
        # A mistyped state would be a final one, and let the job's dependents start after its failure.
        if then is not None and then not in own and not (profile.knows(then) and _is_awaited(plan, then)):
            compiler.refuse(key, f"has a trigger with then={then!r}, {undeclared(then, own)}")


def _is_awaited(plan: Plan, state: str) -> bool:
    """Whether a dependency, a trigger or a translation acts on a state."""
    return any(
        state in spec["translate"]
        or any(state in dependency["states"] for dependency in spec["needs"])
        or any(state in trigger["on"] for trigger in spec["triggers"])
        for spec in plan.values()
    )


def _check_translation(compiler: Compiler, key: str, known: set[str]) -> None:
    profile, outer = (load_profile(compiler.plan[each]["profile"]) for each in (key, parent_of(key)))
    for mine, theirs in compiler.plan[key]["translate"].items():
        if mine not in known:
            compiler.refuse(key, f"translates {mine!r}, {undeclared(mine, known)}")
        if not outer.knows(theirs):
            compiler.refuse(key, f"translates {mine!r} to {theirs!r}, which its parent's profile lacks")
        if (profile.kind(mine) or "final") == "final" != outer.kind(theirs):
            compiler.refuse(key, f"translates the final state {mine!r} to {theirs!r}, which is not final")
