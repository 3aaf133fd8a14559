"""batch_celery does what Spring Batch was recorded doing."""

import pytest

from tests.conformance import flow_harness, recorded
from tests.conformance.chunk_harness import ChunkCase
from tests.flows.sites import open_site

FLOWS = recorded.load("flow_cases.jsonl")
CHUNKS = recorded.load("chunk_cases.jsonl")


@pytest.fixture(scope="module")
def sqlite(request):
    with open_site(request, "sqlite") as site:
        yield site


@pytest.fixture(scope="module", params=["postgresql", "mysql"])
def server(request):
    with open_site(request, request.param) as site:
        yield site


@pytest.fixture(
    scope="module",
    params=[("postgresql", "redis"), pytest.param(("sqlite", "batch"), marks=pytest.mark.slow)],
    ids=["broker", "database"],
)
def cluster(request):
    with open_site(request, *request.param) as site:
        site.workers.start("tests.conformance.app", env=site.env | {"BATCH_CASES": recorded.FOLDER}, concurrency=3)
        yield site


def check_flow(site, case, folder, **options):
    job = flow_harness.define(site.batch, case["name"], case["job"])
    assert flow_harness.play(job, case, folder, **options) == [run["expect"] for run in case["runs"]]


def check_chunk(site, case):
    assert ChunkCase(site.batch, site.db, case).play() == [run["expect"] for run in case["runs"]]


@pytest.mark.parametrize("case", FLOWS, ids=recorded.name_of)
def test_a_flow_case_passes_in_process(sqlite, case, tmp_path):
    check_flow(sqlite, case, tmp_path)


@pytest.mark.parametrize("case", CHUNKS, ids=recorded.name_of)
def test_a_chunk_case_passes_in_process(sqlite, case):
    check_chunk(sqlite, case)


@pytest.mark.parametrize("case", recorded.sample(FLOWS), ids=recorded.name_of)
def test_a_flow_case_passes_on_a_database_server(server, case, tmp_path):
    check_flow(server, case, tmp_path)


@pytest.mark.parametrize("case", recorded.sample(CHUNKS), ids=recorded.name_of)
def test_a_chunk_case_passes_on_a_database_server(server, case):
    check_chunk(server, case)


@pytest.mark.parametrize("case", recorded.for_workers(FLOWS), ids=recorded.name_of)
def test_a_flow_case_passes_on_workers(cluster, case, tmp_path):
    check_flow(cluster, case, tmp_path, on_workers=True)
