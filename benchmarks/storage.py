"""Files on object storage, against the same files on a disk."""

import json
import os
from unittest import mock

from benchmarks.data import ROWS, check_table, empty_table, write_file
from benchmarks.races import race, show
from benchmarks.rig import at_most, report
from tests.support.servers.storage import AWS_ENVIRONMENT, S3


def storage(rig, rounds, rows=ROWS):
    """A million rows into PostgreSQL, from a disk and from an S3 server on loopback."""
    path = write_file(rig.folder / "payments.csv", rows)
    with (
        S3() as s3,
        mock.patch.dict(os.environ, AWS_ENVIRONMENT, BENCH_STORAGE=json.dumps(s3.options)),
        rig.ours() as ours,
    ):
        url = f"{s3.create_bucket()}/payments.csv"
        s3.files.put_file(str(path), url)
        empty_table(ours.db)

        def load(source):
            seconds, _ = ours.run("rows", path=source)
            check_table(ours.db, rows)
            return seconds

        times = race(rounds, disk=lambda: load(str(path)), s3=lambda: load(url))
        share = s3.fetched(url) / (rounds + 1) / path.stat().st_size
    show(times, "From a disk", "disk")
    show(times, "From S3", "s3", "disk", 1.5)
    report("Bytes fetched, for each byte of the file", f"{share:.2f}", at_most(share, 2.1))
