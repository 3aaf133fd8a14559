"""A night fails, a release changes the pipeline, and the night is restarted."""

import random
from contextlib import ExitStack
from dataclasses import make_dataclass
from datetime import date
from typing import Annotated

import pytest

from batch_celery import DefinitionChanged, NotIdentifying, Tasklet
from batch_celery.pipelines import After, External, Member, Pipeline, Profile, Rerun, State, Submit, submit
from tests.conftest import open_batch
from tests.pipelines.test_lifecycle import MONDAY, TUESDAY


class Release(dict):
    """One version of the app. Looking a job up defines it."""

    def __init__(self, batch, log, broken):
        self.batch, self.log, self.broken = batch, log, broken

    def __missing__(self, name):
        def work(ctx):
            self.log.append(name)
            if name in self.broken:
                raise RuntimeError("broken")

        return self.setdefault(name, self.batch.job(name, Tasklet("work", work)))

    def member(self, job, after=(), **options):
        return Member(self[job], after=after, **options)

    def nested(self, name, *members):
        return Pipeline(self.batch, name, members)

    def run(self, *members, params=MONDAY, new=False, **options):
        """Gives the execution, and the jobs that it ran."""
        pipeline = Pipeline(self.batch, "P", members, **options)
        earlier = self.batch.executions("P")
        return (earlier[0].restart(here=True) if earlier else pipeline.run(params, new=new)), self.log


@pytest.fixture
def release(database_url):
    with ExitStack() as stack:
        yield lambda broken="": Release(stack.enter_context(open_batch(database_url)), [], broken.split())


on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def failed_night(release, **options):
    r = release("post")
    run, log = r.run(r["load"], r.member("post", "load"), r.member("report", "post"), **options)
    assert (run.status, log) == ("FAILED", ["load", "post"])
    return run


def test_new_members_run_in_their_places_and_finished_ones_do_not_run_again(release):
    first, r = failed_night(release), release()
    run, log = r.run(
        r.member("zip", "report"),
        r.member("report", "post"),
        r.member("post", ["load", "verify"]),
        r.member("verify", "watch"),
        r.member("watch", "load"),
        r["load"],
    )
    assert (run.status, log) == ("COMPLETED", ["watch", "verify", "post", "report", "zip"])
    assert first.members == run.members


@on_sqlite
def test_a_member_that_is_added_to_a_finished_nested_pipeline_holds_back_its_dependents(release):
    r = release("post")
    r.run(r.nested("imports", r["load"]), r.member("post", "imports"))
    r = release()
    run, log = r.run(r.nested("imports", r["load"], r.member("rates", "load")), r.member("post", "imports"))
    assert (run.status, log) == ("COMPLETED", ["rates", "post"])


def test_a_removed_member_is_gone_whether_it_had_finished_failed_or_was_waiting(release):
    failed_night(release)
    r = release()
    run, log = r.run(r["report"])
    assert (run.exit_code, log, [each.path for each in run.members]) == ("COMPLETED", ["report"], ["", "report"])


@on_sqlite
def test_a_renamed_or_moved_member_keeps_its_work(release):
    # In a pipeline that was launched as new, nothing but the member leads to its job's instance.
    failed_night(release, new=True)
    r = release()
    moved = r.nested("imports", r.member("load", name="first"))
    run, log = r.run(moved, r.member("post", moved, name="second"), r.member("report", "second"))
    assert (run.status, log) == ("COMPLETED", ["post", "report"])
    assert [each.record.number for each in r.batch.executions("post")] == [2, 1]


@on_sqlite
def test_a_member_of_the_same_job_with_other_parameters_is_other_work(release):
    r = release("post")
    r.run(r.member("load", name="eu", params={"region": "eu"}), r["post"])
    r = release()
    assert r.run(r.member("load", name="us", params={"region": "us"}), r["post"])[1] == ["load", "post"]


@on_sqlite
def test_a_job_that_may_have_been_renamed_is_refused_and_the_advice_works(release):
    failed_night(release)
    r = release()
    with pytest.raises(DefinitionChanged, match=r"'load' has begun its work.*gained 'fetch'.*keep 'load'") as refusal:
        r.run(r["fetch"], r.member("post", "fetch"), r.member("report", "post"))
    assert "--new" not in str(refusal.value)
    r = release()
    run, log = r.run(r["load"], r["fetch"], r.member("post", "fetch"), r.member("report", "post"))
    assert (run.status, log) == ("COMPLETED", ["fetch", "post", "report"])


@on_sqlite
def test_submitted_children_stay_and_their_parent_cannot_be_renamed(release):
    def members(r, **options):
        scan = r.batch.job("scan", Tasklet("scan", lambda ctx: submit(r["file"], {"n": 1})))
        return [Member(scan, submits=[r["file"]], **options), r.member("report", scan)]

    r = release("file")
    r.run(*members(r))
    r = release()
    with pytest.raises(DefinitionChanged, match="'scan' has begun its work"):
        r.run(*members(r, name="find"))
    r = release()
    assert r.run(*members(r), r.member("zip", "report"))[1] == ["file", "report", "zip"]


@on_sqlite
def test_a_half_done_job_whose_new_dependency_says_no_is_blocked_and_not_skipped(release):
    failed_night(release)
    r = release()
    run, log = r.run(r["load"], r.member("post", After("load", when=lambda run, params: False)))
    assert (run.status, run.member("post").state, log) == ("FAILED", "BLOCKED", [])


@on_sqlite
@pytest.mark.parametrize(("fallback", "expected"), [(False, ["pay", "post", "tell"]), (True, ["post"])])
def test_a_skip_is_judged_anew_if_its_dependency_has_changed_and_nothing_has_acted_on_it(release, fallback, expected):
    def members(r, after):
        others = [r.member("instead", After("pay", select="unreachable"))] if fallback else []
        return [r["load"], r["post"], r.member("pay", after), r.member("tell", "pay"), *others]

    r = release("post")
    r.run(*members(r, After("load", when=lambda run, params: False)))
    r = release()
    run, log = r.run(*members(r, "load"))
    assert (run.status, sorted(log)) == ("COMPLETED", expected)


@on_sqlite
def test_triggers_keep_their_counts_when_others_are_added(release):
    r = release("post")
    assert r.run(r.member("post", triggers=[Submit(r["page"], on="FAILED")]))[1] == ["post", "page"]
    r = release("post")
    triggers = [Submit(r["mail"], on="FAILED"), Submit(r["page"], on="FAILED"), Rerun(limit=1)]
    assert sorted(r.run(r.member("post", triggers=triggers))[1]) == ["mail", "post", "post"]


@on_sqlite
def test_an_operators_decisions_outlast_the_change(release):
    r = release("load post")
    run, _ = r.run(r["load"], r["post"], r["old"], r.member("report", ["load", "post"]), r.member("zip", "post"))
    run.ignore("report", "load").cancel("zip")
    r = release("load")
    members = [r["audit"], r["load"], r["post"], r["old"], r.member("zip", "post", name="pack")]
    run, log = r.run(*members, r.member("report", ["audit", "load", "post"]))
    assert (run.status, sorted(log)) == ("FAILED", ["audit", "load", "post", "report"])


@on_sqlite
def test_a_new_profile_must_still_have_the_states_that_members_ended_in(release):
    failed_night(release)
    r = release()
    with pytest.raises(DefinitionChanged, match="'load' has ended COMPLETED, which is not a final state"):
        r.run(r["load"], r.member("post", "load"), profile=Profile(State("OK", codes="COMPLETED")))
    r = release("post")
    run, log = r.run(r["load"], r["post"], profile=Profile(State("MISSED", codes="FAILED"), "COMPLETED"))
    assert (run.exit_code, log) == ("MISSED", ["post"])


@on_sqlite
def test_a_restart_that_is_stopped_before_it_opens_changes_nothing(release):
    first, r = failed_night(release), release()
    stopped = r.nested("P", r["load"], r["audit"], r.member("post", "audit")).launch(MONDAY).stop()
    assert stopped.members == first.members
    r = release()
    assert r.run(r["load"], r.member("post", "load"), r.member("zip", "post"))[1] == ["post", "zip"]


@on_sqlite
def test_a_new_external_dependency_holds_back_a_failed_member(release):
    failed_night(release)
    r = release()
    r["rates"].run(TUESDAY)
    run, log = r.run(r["load"], r.member("post", External("rates", unresolved="error")))
    assert (run.member("post").state, log) == ("ERROR", ["rates"])


def test_a_restart_with_other_parameters_keeps_the_day_that_a_function_first_gave(night):
    today, seen = [date(2026, 3, 2)], []
    a, b = night.jobs("AB")
    later = Member(b, after=a, params=lambda params: {"day": today[0], "copy": params.note})
    model = make_dataclass("Loose", [("note", Annotated[str, NotIdentifying])])
    run = night.launch(night.pipeline("P", a, later, params=model), {"note": "one"})
    night.end(run, "A", "FAILURE")
    today[0] = date(2026, 3, 3)
    run = run.restart({"note": "two"})
    night.end(run, "A")
    night.end(run, "B", action=lambda ctx: seen.append((ctx.params.day, ctx.params.copy)))
    assert seen == [(date(2026, 3, 2), "two")]


@on_sqlite
def test_mended_parameters_reach_a_member_that_has_yet_to_run(release):
    r = release("post")
    r.run(r["post"], r.member("report", "post", params={"region": "ue", "typo": 1}))
    r = release()
    r.run(r["post"], r.member("report", "post", params={"region": "eu"}))
    assert r.batch.executions("report")[0].params == MONDAY | {"region": "eu"}


def random_members(rng, r, names):
    """Members in the order of `names`, some of them nested, and the jobs that each job has to wait for."""
    members, earlier, waits, names = [], {}, {}, list(names)
    while names:
        group = [names.pop(0) for _ in range(min(len(names), rng.choice([1, 1, 2])))]
        after = rng.sample(sorted(earlier), min(len(earlier), rng.randrange(3)))
        name = rng.choice([group[0], f"as {group[0]}"]) if len(group) == 1 else f"in {group[0]}"
        job = r[group[0]] if len(group) == 1 else r.nested(name, *(r[each] for each in group))
        members.append(Member(job, name=name, after=after, new=len(group) == 1))
        waits |= dict.fromkeys(group, frozenset(job for each in after for job in earlier[each]))
        earlier[name] = group
    return members, waits


@on_sqlite
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_whatever_releases_rearrange_each_job_completes_once_and_after_what_it_waits_for(release, seed):
    rng, done = random.Random(seed), []
    for names, broken in (("abcde", rng.choice("abcde")), ("abcdefg", "g"), ("abcdefgh", "")):
        r = release(broken)
        members, waits = random_members(rng, r, rng.sample(names, len(names)))
        run, log = r.run(*members, new=True)
        for job in log:
            assert job not in done
            assert waits[job] <= set(done)
            done += [] if job == broken else [job]
        if run.status == "COMPLETED":
            break
    assert (run.status, sorted(done)) == ("COMPLETED", sorted(names))
