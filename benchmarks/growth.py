"""What happens as history, files and the cluster grow."""

import time
from statistics import median

from batch_celery.flower.metrics import Exporter
from benchmarks.data import ROWS, check_table, empty_table, write_file
from benchmarks.races import race
from benchmarks.rig import at_most, report

LARGE = 100_000


def history(rig, rounds):
    """Launch, claim and commit in an empty repository, and in one with many old executions."""
    with rig.ours() as fresh, rig.ours() as old:
        _age(old)

        def launches(cluster):
            spent = []
            for _ in range(40):
                began = time.perf_counter()
                execution = cluster.batch.launch("stamp", new=True)
                spent.append(time.perf_counter() - began)
                execution.wait(60)
            return median(spent)

        measures = {
            "Launch": launches,
            "Claim and end": lambda cluster: cluster.fan(500) / 500,
            "Commit": lambda cluster: cluster.run("commits", n=1000)[0] / 1000,
        }
        for name, measure in measures.items():
            times = race(3 * rounds, fresh=lambda m=measure: m(fresh), old=lambda m=measure: m(old))
            ratio = median(times["old"]) / median(times["fresh"])
            figure = f"{median(times['old']) * 1000:.2f} ms = {ratio:.2f} x"
            report(f"{name} with {LARGE:,} old executions against none", figure, at_most(ratio, 1.1, " x"))

        exporter, scrapes = Exporter(old.batch), []
        for _ in range(rounds):
            began = time.perf_counter()
            list(exporter.collect())
            scrapes.append(time.perf_counter() - began)
        report(f"Metrics with {LARGE:,} old executions", f"{median(scrapes):.2f} s", at_most(median(scrapes), 1, " s"))


def _age(cluster):
    """Copy one real execution, with its instance and its unit, many times."""
    execution, db = cluster.run("stamp")[1], cluster.db
    new_id = "1000000 + n"
    shared = {"id": new_id, "instance_id": new_id}
    for table, where, changed in (
        ("batch_instance", f"id = {execution.record.instance_id}", {"id": new_id, "params_key": "md5(n::text)"}),
        ("batch_execution", f"id = {execution.id}", shared | {"ended_at": "t.ended_at - interval '1 day'"}),
        ("batch_unit", f"execution_id = {execution.id}", shared | {"execution_id": new_id, "root_id": new_id}),
    ):
        columns = [column.name for column in db.execute(f"SELECT * FROM {table} LIMIT 0").description]
        values = ", ".join(changed.get(column, f't."{column}"') for column in columns)
        db.execute(f"INSERT INTO {table} SELECT {values} FROM {table} t, generate_series(1, {LARGE}) n WHERE {where}")
        db.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'id'), max(id)) FROM {table}")
    db.execute("VACUUM ANALYZE")


def memory(rig, rounds):
    """The peak size of a worker's processes. Linux only."""
    files = {rows: str(write_file(rig.folder / f"{rows}.csv", rows)) for rows in (ROWS, 10 * ROWS)}
    for job, limit in (("rows", 150), ("arrow", 300)):
        with rig.ours() as ours:
            empty_table(ours.db)
            for rows, path in files.items():
                seconds, _ = ours.run(job, path=path)
                check_table(ours.db, rows)
                peak = ours.largest_process()
                report(
                    f"Largest process after {rows:,} {job}",
                    f"{peak:.0f} MB, {seconds:.1f} s",
                    at_most(peak, limit, " MB"),
                )


def nodes(rig, rounds):
    """Partitions that sleep for half a second, twenty for each node."""
    for count in (2, 8, 32):
        with rig.ours(nodes=count) as ours:
            with ours.traffic() as counts:
                seconds, _ = ours.run("naps", n=20 * count, seconds=0.5)
            statements = counts["statements"] / (20 * count)
        report(f"{count} nodes: ideal 10.0 s, {statements:.1f} statements a partition", f"{seconds:.2f} s")
