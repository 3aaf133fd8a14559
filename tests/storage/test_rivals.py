"""Several owners at one URL. STORAGE_RIVALS="s3 sftp" freezes an owner on those servers too."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from batch_celery import Chunk, Partitioned, current_step
from batch_celery.engine import recovery
from batch_celery.engine.units import get_unit
from batch_celery.items import CsvReader, CsvWriter
from batch_celery.items.files.storage.stores import Store
from batch_celery.items.files.writing import remote_place
from batch_celery.model.urls import Url
from batch_celery.runtime.context import claim_of
from tests.items.file_support import save
from tests.storage.support import on, table
from tests.waiting.crank import Crank


@on("memory", *os.environ.get("STORAGE_RIVALS", "").split())
@pytest.mark.parametrize("merge", [False, True])
def test_an_owner_that_wakes_at_any_request_after_a_takeover_does_no_harm(
    sqlite_batch, tmp_path, folder, monkeypatch, merge
):
    def call(*arguments, real=Store.call):
        # While a step holds SQLite's write lock, nobody can take it over.
        if not frozen and not claim_of(current_step()).transaction.has_begun and next(requests) == freeze_at:
            frozen.append(unit_id := claim_of(current_step()).unit.id)
            sqlite_batch.repository.transact(lambda tx: recovery.owner_lost(tx, get_unit(tx.connection, unit_id), ""))
            with ThreadPoolExecutor(1) as other_worker:
                other_worker.submit(crank.run).result()
            assert execution.refresh().status == "COMPLETED", execution.error
            assert folder.contents()["out.csv"] == table(range(3)).encode()
            folder.put("out.csv", "The file of the next run")
        return real(*arguments)

    writer = CsvWriter(folder / "out.csv", merge=merge, **folder.options)
    step = Chunk("export", CsvReader(save(tmp_path, table(range(3)))), writer, size=2, transferable=True)
    job, crank = sqlite_batch.job("export", Partitioned(step, grid_size=1) if merge else step), Crank(sqlite_batch)
    monkeypatch.setattr(Store, "call", call)
    for freeze_at in count():
        requests, frozen, execution = count(), [], job.launch(new=True)
        crank.run()
        if not frozen:
            break
        assert execution.refresh().status == "COMPLETED"
        assert folder.contents()["out.csv"] == b"The file of the next run", freeze_at
    assert freeze_at > 5


def test_many_partitions_get_the_lock_of_a_distant_server_one_at_a_time(folder, monkeypatch):
    def call(*arguments, real=Store.call):
        clock.sleep(0.05)
        with server:
            return real(*arguments)

    def hold(_):
        with remote_place.RemotePlace(Url.parse(folder / "out.csv"), None).locked(Path("/.lock")):
            inside.append(None)
            clock.sleep(0.1)
            together = len(inside)
            inside.pop()
        return together

    def sleep(seconds):
        slept.seconds = getattr(slept, "seconds", 0) + seconds
        time.sleep(seconds / 20)

    # Each thread has a fast clock of its own, which a busy machine does not move.
    inside, server, slept = [], threading.Lock(), threading.local()
    clock = SimpleNamespace(sleep=sleep, monotonic=lambda: getattr(slept, "seconds", 0))
    monkeypatch.setattr(remote_place, "time", clock)
    monkeypatch.setattr(remote_place, "LOCK_SECONDS", 100)
    monkeypatch.setattr(Store, "call", call)
    with ThreadPoolExecutor(32) as pool:
        assert set(pool.map(hold, range(32))) == {1}
    assert folder.contents() == {}


def test_the_lock_of_a_dead_process_expires(folder, monkeypatch):
    monkeypatch.setattr(remote_place, "LOCK_SECONDS", 1)
    monkeypatch.setattr(remote_place, "time", SimpleNamespace(sleep=float, monotonic=count(0, 0.1).__next__))
    folder.put(".lock/dead", "held")
    with remote_place.RemotePlace(Url.parse(folder / "out.csv"), None).locked(Path("/.lock")):
        assert ".lock/dead" not in folder.contents()
