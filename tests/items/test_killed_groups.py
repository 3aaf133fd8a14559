from contextlib import closing
from decimal import Decimal

import sqlalchemy as sa

from tests.items.statements_app import build, entries


def test_groups_and_totals_are_whole_after_real_kills(workers, sqlite_url, tmp_path, monkeypatch):
    rows = [{"id": n, "account": n % 12, "amount": Decimal(f"{n}.25")} for n in range(36)]
    source = sa.create_engine(f"sqlite:///{tmp_path / 'source.sqlite3'}", poolclass=sa.NullPool)
    with source.begin() as connection:
        entries.create(connection)
        connection.execute(entries.insert(), rows)
    lines = [f"{row['account']},{row['amount']}\n" for row in sorted(rows, key=lambda row: -row["account"])]
    (tmp_path / "in.csv").write_text("".join(["account,amount\n", *lines, "T,639.00\n"]))

    monkeypatch.setenv("STATEMENTS_FOLDER", str(tmp_path))
    env = {"STATEMENTS_URL": sqlite_url, "STATEMENTS_SOURCE": str(source.url), "STATEMENTS_FOLDER": str(tmp_path)}
    workers.start_many(2, "tests.items.statements_app", env=env, forked=True)
    with closing(build(sqlite_url, source.url)) as batch:
        for name, moment in {"file": "flush 3", "table": "write 6"}.items():
            params = {"source": str(tmp_path / "in.csv"), "kills": {moment: "process"}}
            assert batch.jobs[name].launch(params).wait(timeout=120).status == "COMPLETED"

            assert (tmp_path / moment).exists()
            header, *details, trailer = (tmp_path / f"{name}.txt").read_text().splitlines()
            assert (header.strip(), trailer) == (f"H{name}", "T120639.00")
            assert sorted(details) == [f"D{n:02}{3 * n + 36:04}.75" for n in range(12)]
