"""Two workers that share no folder. STORAGE_ROWS=1000000 runs it at full size."""

import json
import os
import signal
from contextlib import closing

import sqlalchemy as sa

from tests.storage import s3_app
from tests.storage.support import on
from tests.support.traps import Trap
from tests.support.waiting import wait_until

ROWS = int(os.environ.get("STORAGE_ROWS", 20_000))


@on("s3")
def test_a_load_and_a_merged_export_survive_kills(workers, postgres_url, folder, s3, tmp_path):
    memo = "x" * max(30, 8_000_000 // ROWS)
    content = ("id,memo\r\n" + "".join(f'{n},"{n}, {memo}"\r\n' for n in range(1, ROWS + 1))).encode()
    source = folder.put("in.csv", content)
    with closing(s3_app.build(postgres_url, s3.options)) as batch:
        s3_app.payments.create(sa.create_engine(postgres_url, poolclass=sa.NullPool))
        batch.migrate()
        for name in ("one", "two"):
            (tmp_path / name).mkdir()
            env = {"S3_APP": json.dumps([postgres_url, s3.options, source]), "TMPDIR": tmp_path / name}
            workers.start("tests.storage.s3_app", env=env, cwd=tmp_path / name, wait=False)
        workers.wait_until_ready()
        traps = [Trap(tmp_path, place) for place in ("load", "export", "merge")]
        params = {"source": source, "target": folder / "out.csv", "traps": str(tmp_path), "trap_at": ROWS * 9 // 20}
        execution = batch.launch("copy", params)
        for trap in traps:
            wait_until(lambda trap=trap: trap.sprung, 150, f"a worker to reach {trap.place!r}")
            folder.files.invalidate_cache()
            assert not folder.files.exists(folder / "out.csv")
            os.kill(trap.wait(), signal.SIGKILL)
        assert execution.wait(150).status == "COMPLETED", execution.error
        for step in (execution.steps["load"], execution.steps["export"]):
            assert (step.totals.read, step.totals.written) == (ROWS, ROWS)

    print(f"Fetched {s3.fetched(source):,} bytes of a file of {len(content):,}.")
    # The partition that was killed fetches the rest of its range again.
    assert s3.fetched(source) <= 2.45 * len(content)
    assert folder.contents() == {"in.csv": content, "out.csv": content}
    assert not s3.files.list_multipart_uploads(folder.path)
    assert [*(tmp_path / "one").rglob("*csv*"), *(tmp_path / "two").rglob("*csv*")] == []
