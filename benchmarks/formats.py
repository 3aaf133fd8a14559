"""Loads of a large XML file and a large workbook."""

from datetime import date, timedelta

import xlsxwriter

from benchmarks.data import ROWS, cents, check_table, empty_table
from benchmarks.rig import at_most, report

SHEET_ROWS = ROWS // 2


def formats(rig, rounds):
    """The time and the peak size of a worker's processes, for XML and for a workbook. Linux only."""
    for job, rows, write in (("xml", ROWS, write_xml), ("xlsx", SHEET_ROWS, write_workbook)):
        write(path := rig.folder / f"payments.{job}", rows)
        with rig.ours() as ours:
            empty_table(ours.db)
            seconds, _ = ours.run(job, path=str(path))
            check_table(ours.db, rows)
            peak = ours.largest_process()
        what = f"Largest process after {rows:,} rows of {job} ({path.stat().st_size / 1e6:.0f} MB)"
        report(what, f"{peak:.0f} MB, {seconds:.1f} s", at_most(peak, 200, " MB"))


def payments(rows):
    for n in range(1, rows + 1):
        day = date(2020, 1, 1) + timedelta(n % 1500)
        yield n, f"ACC{n % 50_000:06}", cents(n) / 100, day, f"invoice {n}, batch {n % 97}"


def write_xml(path, rows):
    with open(path, "w") as file:
        file.write('<payments xmlns="urn:example:payments">\n')
        file.writelines(
            f'<payment id="{n}"><account>{account}</account><amount>{amount:.2f}</amount><day>{day}</day>'
            f"<memo>{memo}</memo></payment>\n"
            for n, account, amount, day, memo in payments(rows)
        )
        file.write("</payments>\n")


def write_workbook(path, rows):
    """As Excel does, this puts all texts into one table. Every memo is different, so that table is large."""
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["id", "account", "amount", "day", "memo"])
        for number, values in enumerate(payments(rows), 1):
            sheet.write_row(number, 0, values)
