from contextlib import closing

from tests.items.export_app import build

KILLS = {"write 5": "process", "flush 10": "worker", "finish": "process"}


def test_files_have_the_unbroken_bytes_after_real_kills_and_takeovers(workers, postgres_url, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("id,text\n" + "".join(f'{n},"中文\n{n}"\n' for n in range(60)))

    def params(folder, kills):
        paths = {kind: str(tmp_path / folder / f"rows.{kind}") for kind in ("csv", "jsonl", "parquet")}
        return {"source": str(source), "kills": kills, **paths}

    def files(folder):
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir() if path.suffix != ".runs"}

    started = workers.start_many(2, "tests.items.export_app", env={"EXPORT_URL": postgres_url}, forked=True)
    with closing(build(postgres_url)) as batch:
        job = batch.jobs["export"]
        assert job.run(params("unbroken", {})).status == "COMPLETED"
        assert job.launch(params("killed", KILLS)).wait(timeout=120).status == "COMPLETED"

    assert all((tmp_path / moment).exists() for moment in KILLS)
    assert sorted(worker.running for worker in started) == [False, True]
    assert files("killed") == files("unbroken")
    assert sum(data.count(b"\n") for name, data in files("killed").items() if name.endswith(".jsonl")) == 60
