"""How much of a service's limit a step uses."""

from statistics import median

from benchmarks.data import expect
from benchmarks.rig import at_most, report
from tests.support.payments import Payments, is_declined, most_in_a_window

ITEMS = 600


def calls(rig, rounds):
    """Charges through a service with 200 ms of latency, a limit of 20 a second, and some 429s, 500s and declines."""
    for label, job, nodes in (("One slot", "charges", 1), ("Three workers", "spread_charges", 3)):
        with rig.ours(nodes=nodes) as ours:
            ours.db.execute("CREATE TABLE numbers (run text, n integer)")
            speeds, crowds = [], []
            for run in map(str, range(min(rounds, 3))):
                with Payments() as service:
                    seconds, _ = ours.run(job, run=run, n=ITEMS, service=service.url)
                expected = [number for number in range(ITEMS) if not is_declined(number)]
                written = ours.db.execute("SELECT n FROM numbers WHERE run = %s ORDER BY n", [run]).fetchall()
                expect((service.charged(run), [row[0] for row in written]), (expected, expected))
                speeds.append(ITEMS / seconds)
                crowds.append(most_in_a_window(service.arrived))
            speed = median(speeds)
            target = f"{'met' if speed >= 18 else 'MISSED'}: at least 18" if nodes == 1 else ""
            report(label, f"{speed:.1f} items a second", target)
            report("The most requests that arrived within a second", str(max(crowds)), at_most(max(crowds), 20))
