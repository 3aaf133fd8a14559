import io
import zipfile

import pytest


def on(*kinds):
    """Run a test with the fixture `folder` in each of these places."""
    marked = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in ("s3", "sftp"))) for kind in kinds]
    return pytest.mark.parametrize("folder", marked, indirect=True)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def table(ids):
    return "id\r\n" + "".join(f"{number}\r\n" for number in ids)


def failing_once_at(*ids):
    """A processor that fails the first time that it meets each of these."""
    left = set(ids)

    def process(row):
        if int(row["id"]) in left:
            left.remove(int(row["id"]))
            raise RuntimeError("It fails here.")
        return row

    return process


def run_to_the_end(job, most=30):
    """Restart for as long as `failing_once_at` is why it fails. Returns the number of executions."""
    for count in range(1, most):
        execution = job.run()
        if execution.status == "COMPLETED":
            return count
        assert "It fails here" in execution.error.message, execution.error.traceback
    raise AssertionError("The job never completed.")
