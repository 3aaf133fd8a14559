"""Random readers, writers, partitions and failures end with the data that a plain loop gives."""

import os
import random

import pytest

from batch_celery import Chunk, Partitioned, Retry, Skip
from tests.properties.random_jobs import READERS, WRITERS, Scenario

# BATCH_CASES=500 runs more of them on each database.
CASES = int(os.environ.get("BATCH_CASES", 30))


@pytest.mark.parametrize("first", range(0, CASES, 10))
@pytest.mark.slow
def test_a_random_job_ends_like_a_plain_loop(batch, db, tmp_path, first):
    for number in range(first, first + 10):
        seed = f"{db.dialect.name}-{number}"
        chance = random.Random(seed)
        (folder := tmp_path / seed).mkdir()
        scenario = Scenario(chance, batch, db, folder)
        reader, writer = chance.choice(list(READERS)), chance.choice(list(WRITERS))
        if writer == "changed objects":
            reader = "objects"
        source, partitioners = READERS[reader](scenario)
        step = Chunk(
            "load",
            **source,
            **WRITERS[writer](scenario),
            size=chance.choice([None, 1, 7, 25]),
            retry=Retry(TimeoutError),
            skip=Skip(*scenario.SKIPPED, limit=100),
            listeners=[scenario],
        )
        if partitioners and chance.random() < 0.7:
            step = Partitioned(step, chance.choice(partitioners), grid_size=chance.randint(2, 5))
        job = batch.job(seed, step)

        while (execution := job.run()).status != "COMPLETED":
            assert execution.status == "STOPPED" or execution.error.type == "Crash", (seed, reader, writer)

        assert scenario.actual() == scenario.expected(), (seed, reader, writer)
        assert execution.steps["load"].totals.read == len(scenario.rows), (seed, reader, writer)
        assert len(list(execution.skips())) == scenario.expected_skips, (seed, reader, writer)
