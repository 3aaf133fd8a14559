"""A made-up day of payments, with the faults that a reconciliation is there to find."""

import csv
import random
from datetime import date
from decimal import Decimal
from pathlib import Path


def money(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)


def payments(day: date, count: int) -> dict[str, int]:
    """Cents by reference. The same day always gives the same payments."""
    chance = random.Random(f"ledger {day}")
    return {f"P{day:%Y%m%d}-{number:07}": chance.randint(100, 50_000) for number in range(count)}


def write_statement(path: Path, day: date, booked: dict[str, int], damaged: int) -> None:
    """The bank's view: some payments are missing, some lost a fee, some are not ours, and `damaged` are unreadable."""
    chance = random.Random(f"bank {day}")
    rows = []
    for reference, cents in booked.items():
        luck = chance.random()
        if luck > 0.001:
            rows.append([reference, str(day), str(money(cents - 35 if luck < 0.003 else cents))])
        if luck > 0.999:
            rows.append([f"X{reference[1:]}", str(day), str(money(chance.randint(100, 50_000)))])
    for row in chance.sample(rows, min(damaged, len(rows))):
        column, text = chance.choice([(2, "n/a"), (2, f"{row[2]}5"), (1, f"{day:%Y-%m}-32")])
        row[column] = text

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["Reference", "Settled on", "Amount"], *rows])
