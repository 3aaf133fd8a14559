"""A totals row is known by its numbers."""

import random
import re

import pytest

from batch_celery.errors import InputError
from batch_celery.items import CsvReader, FixedWidthReader
from tests.items.file_support import read_all, save

TRADES = "2024-01-02,Buy,-5.00 2024-01-03,Sell,7.00 2024-01-04,Sell,7.00"


def reader_of(folder, rows, **options):
    """Spaces part the rows, and underscores stand for spaces."""
    lines = [row.replace("_", " ") for row in rows.split()]
    delimiter = ";" if ";" in rows else ","
    header = delimiter.join("abcdef"[: lines[0].count(delimiter) + 1])
    return CsvReader(save(folder, "\n".join([header, *lines])), **options)


@pytest.mark.parametrize(
    ("records", "totals"),
    [
        (TRADES, "Account_Total,,9.00"),
        (TRADES, ",,9.00"),
        (TRADES, "Jumla,,9.00"),
        (TRADES, "Jumla,9.00"),
        (TRADES, "2024-01-31,Total,9.00"),
        (TRADES, "Subtotal,,9.00 Total_with_tax,,9.90 Printed_in_May"),
        ("a,10 b,20 c,30", "Jumla,60"),
        ("a,12.50 b,3.10", "Jumla,15.60"),
        ("a;1.200,50_€ b;(200,25) c;7", "Jumla;1.007,25_€"),
        ("a;$1,250 b;$900", "All;$2,150"),
        ("a,0.33 b,0.33 c,0.33 d,99.00", ",100.00"),
        ("a,1 b,2", "Total,3"),
        ("a,5", "Total,5"),
        ("a,1:30 b,2:45", "Total,4:15"),
        ("a,2.5_kg b,4_kg", "Total,6.5_kg"),
        ("a,9.50_CR b,2.25_DR", "Total,7.25_CR"),
        ("a,1.50 b,2.25 c,4.00", "TRAILER,3"),
        ("a,1.50 b,2.25 c,4.00", "Record_count,3"),
        ("a,5 b,-5", "Total,0"),
        ("a,2,1.50 b,5,2.25 c,9,4.00", "Total,16,2.58"),
        ("a,40 b,n/a c,90", "Total,150"),
        ("a,40 c,90", "Total,150"),
    ],
)
def test_a_totals_row_is_refused_and_the_advice_keeps_every_record(tmp_path, records, totals):
    count = len(records.split())
    with pytest.raises(InputError, match=f"line {count + 2}: .*like a totals row") as caught:
        read_all(reader_of(tmp_path, f"{records} {totals}"))
    footer = int(re.search(r"footer=(\d)", str(caught.value))[1])
    assert len(read_all(reader_of(tmp_path, f"{records} {totals}", footer=footer))) == count


@pytest.mark.parametrize(
    "rows",
    [
        "North,4 South,9 Total_Energies,2",
        "North,4 South,9 Total,2",
        "North,1 South,2 Total_Energies,3",
        "1,North,4 2,South,9 3,Total,2",
        "a,1 b,2 c,3",
        "1,1 2,2 3,3",
        "1 2 3",
        "a,10 b,20 c,30",
        "1,a,10 2,b,20 3,c,30",
        "a,1 b,1 c,2 d,4",
        "a,5 b,5",
        "a,10,7 b,20,8 c,30,n/a",
        "a,0 b,0 c,0 Total_Energies,0",
        "a,0 b,0 ,0",
        "a,5 b,6 ,7",
        "2024-12-01,Cafe,3.10 2024-12-02,Books,20.00 2024-12-03,Repayment,23.10",
        "7,Cafe,3.10 8,Books,20.00 9,Repayment,23.10",
        "a,12.50 b,3.10 Total,7.00 c,1.00",
        "1,a,4 2,b,9 3,Total,2 4,c,5",
        "a,1 b,2 ,3 c,4",
        "Total,5 a,4 b,9",
        "Van,4 Car,9 Trailer,7",
    ],
)
def test_ordinary_last_rows_are_data(tmp_path, rows):
    assert len(read_all(reader_of(tmp_path, rows))) == len(rows.split())


@pytest.mark.parametrize("low", [0, -900])
def test_the_sums_cover_all_of_a_large_file(tmp_path, low):
    amounts = random.Random(1).choices(range(low, 1000), k=8000)
    rows = " ".join(f"{'x' * 40},{n}" for n in amounts)
    with pytest.raises(InputError, match=r"line 8002: .*footer=1"):
        read_all(reader_of(tmp_path, f"{rows} Jumla,{sum(amounts)}"), grid=3)
    assert len(read_all(reader_of(tmp_path, f"{rows} Jumla,{sum(amounts) + 1}"))) == 8001


def test_subtotals_do_not_hide_the_total(tmp_path):
    with pytest.raises(InputError, match=r"line 7: .*footer=2.*subtotals"):
        read_all(reader_of(tmp_path, "a,4 b,9 Subtotal,13 c,2 d,5 Subtotal,7 Total,20"))


@pytest.mark.parametrize(
    ("rows", "footer", "line"),
    [
        ("a,12.50 b,3.10 Total,15.60 c,1.00", None, 4),
        ("a,4 b,9 Subtotal,13 c,2 d,5 Subtotal,7 Total,20", 2, 4),
        ("a,4 b,9 Subtotal,13 Total,13", 1, 4),
        ("N,a,4 N_Total,,4 S,b,2 S,c,5 S_Total,,7 W,d,1", None, 6),
        ("a;1.200,50 b;7,00 Zwischensumme;1.207,50 c;2,00", None, 4),
        ("Total,13 a,4 b,9", None, 2),
        ("N_Total,13 a,4 b,9 S_Total,2 c,2", None, 2),
        ("a,12.50 b,3.10 ,15.60 c,1.00", None, 4),
        pytest.param("a,2 " * 9000 + "Subtotal,18000 b,1 c,4 Subtotal,5 Total,18005", 1, 9002, id="far down"),
    ],
)
def test_subtotals_between_the_records_are_refused(tmp_path, rows, footer, line):
    with pytest.raises(InputError, match=f"line {line}: .*like a subtotal.*allow_subtotals=True"):
        read_all(reader_of(tmp_path, rows, footer=footer), grid=2)
    allowed = read_all(reader_of(tmp_path, rows, footer=footer, allow_subtotals=True))
    assert len(allowed) == len(rows.split()) - (footer or 0)


def test_one_column_with_commas_is_offered_a_separator_that_keeps_every_row(tmp_path):
    path = save(tmp_path, "name\nSmith, Al\nDoe, Bo\n")
    with pytest.raises(InputError, match=re.escape("one column, set delimiter='\\t'")):
        read_all(CsvReader(path))
    assert read_all(CsvReader(path, delimiter="\t")) == [{"name": "Smith, Al"}, {"name": "Doe, Bo"}]


def test_a_label_may_run_over_fixed_width_columns(tmp_path):
    path = save(tmp_path, "01AB  1\n02CD  2\nTOTAL 3\n")
    with pytest.raises(InputError, match=r"line 3: .*footer=1"):
        read_all(FixedWidthReader(path, columns={"id": 2, "code": 3, "fee": 2}))
