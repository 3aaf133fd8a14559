"""What the database is asked to do, at work and at rest."""

import time
from statistics import median

import psutil

from benchmarks.data import PARTITIONS, ROWS, STEPS, check_table, empty_table, write_file
from benchmarks.rig import at_most, report

IDLE_SECONDS = 60


def traffic(rig, rounds):
    """Statements and commits for each piece of work, with heartbeats and the waiting client included."""
    path = str(write_file(rig.folder / "payments.csv", ROWS))
    for mode in ("database", "broker"):
        with rig.ours(mode) as ours:
            empty_table(ours.db)
            for label, job, params, pieces in (
                ("chunk", "rows", {"path": path}, lambda execution: execution.counts.commits),
                ("step", "sequence", {}, lambda execution: STEPS),
                ("partition", "fan", {"n": PARTITIONS}, lambda execution: PARTITIONS),
            ):
                with ours.traffic() as counts:
                    execution = ours.run(job, **params)[1]
                statements, commits = (counts[name] / pieces(execution) for name in ("statements", "commits"))
                report(f"A {label} in {mode} mode", f"{statements:.1f} statements, {commits:.1f} commits")
            check_table(ours.db, ROWS)


def idle(rig, rounds):
    """A node with nothing to do, and how soon it starts when there is."""
    for mode in ("database", "broker"):
        with rig.ours(mode, nodes=1) as ours:
            (worker,) = ours.workers
            processes = [psutil.Process(worker.pid), *worker.children()]

            def cpu(processes=processes):
                return sum(sum(process.cpu_times()[:2]) for process in processes)

            with ours.traffic() as counts:
                spent = cpu()
                time.sleep(IDLE_SECONDS)
            rate, share = counts["statements"] / IDLE_SECONDS, (cpu() - spent) / IDLE_SECONDS * 100
            report(f"An idle node in {mode} mode", f"{rate:.2f} statements a second", at_most(rate, 2))
            report("", f"{share:.2f}% of a core", at_most(share, 1, "%"))

            delays = []
            for _ in range(10 * rounds):
                time.sleep(0.1)
                launched = time.time()
                delays.append((ours.run("stamp")[1].steps["stamp"].state["at"] - launched) * 1000)
            report(
                "From the call of launch to the first step's code",
                f"{median(delays):.1f} ms",
                at_most(median(delays), 20, " ms"),
            )
