"""Whatever fails, stops or is suspended on the way, and in whatever order, a pipeline comes to the same end."""

import random
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import pytest

from batch_celery import InvalidAction, LaunchRefused
from batch_celery.pipelines import After, AnyOf, Member
from batch_celery.repository.schema import units
from batch_celery.runtime.execute import run_unit

RANKS = ["WARNING", "SUCCESS", "SKIPPED"]
SELECTIONS = [
    ({}, {"SUCCESS", "WARNING"}),
    ({"states": "SUCCESS"}, {"SUCCESS"}),
    ({"select": "final"}, set(RANKS)),
    ({"select": "unreachable"}, {"SKIPPED"}),
]


@dataclass(frozen=True, eq=False)
class Shape:
    name: str
    code: str | None
    children: list
    any: bool
    needs: list


def make(rng, night, earlier, path="N"):
    """A member that depends only on members which are complete by now, so there is no cycle."""
    needs = [
        (each, *rng.choices(SELECTIONS, [6, 2, 2, 1])[0])
        for each in rng.sample(earlier, min(len(earlier), rng.randrange(3)))
    ]
    count = rng.choice([0, 0, 2]) if len(path) < 4 else 0
    shapes, members = [
        list(each) for each in zip(*(make(rng, night, earlier, f"{path}{n}") for n in range(count)), strict=True)
    ] or ([], [])
    code = None if count and rng.random() < 0.5 else rng.choice(RANKS[:2])
    shape = Shape(path, code, shapes, bool(needs) and rng.random() < 0.4, needs)
    earlier.append(shape)
    after = [After(required.name, **options) for required, options, _ in needs]
    job = night.job(path) if code else night.pipeline(path, *members)
    return shape, Member(job, after=AnyOf(*after) if shape.any else after, children=members if code else ())


def expected(shapes):
    """Each member's exit state, and the jobs that run, straight from the definition."""
    parents = {child: shape for shape in shapes for child in shape.children}

    @cache
    def runs(shape):
        met = [state(required) in accepted for required, _, accepted in shape.needs]
        return (any(met) if shape.any else all(met)) and (shape not in parents or runs(parents[shape]))

    @cache
    def state(shape):
        own = [shape.code] if shape.code and runs(shape) else []
        return min([*own, *map(state, shape.children), "SKIPPED"], key=RANKS.index)

    return {shape.name: state(shape) for shape in shapes}, sorted(
        each.name for each in shapes if each.code and runs(each)
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_end_does_not_depend_on_the_way_there(night, seed):
    rng, shapes, done = random.Random(seed), [], []
    pipeline = night.pipeline("P", *(make(rng, night, shapes, f"N{n}")[1] for n in range(5)))
    codes, run = {shape.name: shape.code for shape in shapes}, pipeline.launch()

    def work(may_fail):
        """Run one unit, which may be an evaluation that is long overdue."""
        if not (ready := night.ready()):
            return False
        unit = rng.choice(ready)
        if unit in night.ready(units.c.step_name == "pipeline"):
            return run_unit(night.worker, *unit) or True
        [name] = (name for name in codes if unit in night.ready(units.c.job_name == name))
        code = "FAILURE" if may_fail and rng.random() < 0.3 else codes[name]
        night.perform(unit, code, lambda ctx: code == "FAILURE" or done.append(name))
        return True

    def by_hand(name):
        if night.batch.executions(name):
            night.batch.launch(name)

    def stop(name):
        run.stop()

    def restart(name):
        run.restart()

    for _ in range(50):
        name = rng.choice(list(codes))
        action = rng.choice([run.suspend, run.resume, run.rerun, by_hand, stop, restart])
        with suppress(InvalidAction, LaunchRefused):
            work(may_fail=True) if rng.random() < 0.6 else action(name)
        [run] = night.batch.executions("P", limit=1)
    for name in codes:
        with suppress(InvalidAction):
            run.resume(name)
    for _ in range(2):
        with suppress(LaunchRefused):
            run.restart()
        while work(may_fail=False):
            pass
    [run] = night.batch.executions("P", limit=1)
    assert run.status == "COMPLETED", run.error or run.waiting_for
    assert ({each.name: each.exit_state for each in run.members[1:]}, sorted(done)) == expected(shapes)
