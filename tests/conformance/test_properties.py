"""Seeded random flows and chunk steps."""

import random

import pytest
import sqlalchemy as sa

from batch_celery.dispatch import local
from batch_celery.engine.units import OFFER_COLUMNS, Offer
from batch_celery.repository.schema import Phase, units
from tests.conformance import flow_harness, recorded, reference
from tests.conformance.chunk_harness import KINDS, ChunkCase
from tests.conformance.random_flows import random_case
from tests.flows.sites import open_site


@pytest.fixture(scope="module")
def sqlite(request):
    with open_site(request, "sqlite") as site:
        yield site


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mysql"])
def site(request):
    with open_site(request, request.param) as site:
        yield site


def test_the_reference_reproduces_the_recorded_flows():
    for case in recorded.load("flow_cases.jsonl", recorded.OURS):
        assert reference.expected(case) == [run["expect"] for run in case["runs"]], case["name"]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_a_random_flow_follows_the_rules(sqlite, seed, tmp_path):
    case, expected = random_case(seed)

    assert flow_harness.play(flow_harness.define(sqlite.batch, case["name"], case["job"]), case, tmp_path) == expected


@pytest.mark.parametrize("seed", range(1000, 1020))
@pytest.mark.slow
def test_the_order_in_which_branches_finish_changes_nothing(sqlite, seed, tmp_path, monkeypatch):
    case, expected = random_case(seed, start_with="split")
    job = flow_harness.define(sqlite.batch, case["name"], case["job"])
    choices = []

    def next_unit(repository, node_id):
        with repository.read() as connection:
            ready = connection.execute(
                sa.select(*OFFER_COLUMNS).where(units.c.phase == Phase.READY).order_by("id")
            ).all()
        choices.append(len(ready))
        return Offer(*choose(ready)) if ready else None

    monkeypatch.setattr(local.offers, "next_local", next_unit)
    for number, choose in enumerate([min, max, random.Random(seed).choice]):  # noqa: B007
        assert flow_harness.play(job, case, tmp_path / str(number)) == expected
    assert max(choices) > 1


class WritesFirst(ChunkCase):
    """The worst writer: its rows are already in the transaction when it raises."""

    def write(self, items, ctx):
        self.store(items, ctx)
        for item in items:
            self.errors.check("write", item)


def random_errors(rng, items):
    for _ in range(rng.randint(0, 7)):
        phase, kind = rng.choice(["read", "process", "write"]), rng.choices(list(KINDS), [5, 2, 2, 1])[0]
        yield {"phase": phase, "item": rng.randint(1, items), "kind": kind, "times": rng.choice([1, 2, 3, 99, 99])}


@pytest.mark.parametrize("seed", range(20))
def test_a_random_chunk_step_accounts_for_every_item_once(site, seed):
    rng = random.Random(f"{site.db.name} {seed}")
    items = range(1, rng.randint(2, 40))
    described = {
        "items": len(items),
        "chunk_size": rng.choice([None, 1, 2, 3, 7, 50]),
        "skip_limit": rng.choice([0, 1, 3, 9]),
        "retry_limit": rng.randint(0, 2),
        "filter": [item for item in items if rng.random() < 0.2],
    }
    case, blamed = WritesFirst(site.batch, site.db, described), set()

    for errors in [*(list(random_errors(rng, len(items))) for _ in range(4)), []]:
        blamed |= {(error["phase"], error["item"]) for error in errors if error["kind"] in ("skippable", "both")}
        execution = case.run(errors)
        counts = execution.counts
        assert counts.read == counts.written + counts.filtered + counts.process_skips + counts.write_skips
        assert counts.skipped <= described["skip_limit"]
        if execution.status == "COMPLETED":
            break

    skips, totals = list(execution.skips()), execution.steps["step"].totals
    skipped = {skip.position for skip in skips}
    assert execution.status == "COMPLETED"
    assert {(skip.phase, skip.position) for skip in skips} <= blamed
    assert case.written() == [item for item in items if item not in skipped and item not in described["filter"]]
    assert (totals.written, totals.skipped, len(skips)) == (len(case.written()), len(skipped), len(skipped))
    assert totals.read + totals.read_skips == len(items)
