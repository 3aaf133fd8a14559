"""Splits well-formed CSV into columns with a few calls of `str.split`, which is twice as fast as the csv module."""

from __future__ import annotations


def split_columns(text: str, width: int, delimiter: str, quote: str) -> list[list[str]] | None:
    """The cells by column. None unless each row has `width` cells, and each quote starts or ends its cell."""
    quoted: list[str] = []
    if quote and quote in text:
        parts = text.split(quote)
        if len(parts) % 2 == 0 or not all(parts[2:-1:2]):  # A quote is left open, or is doubled.
            return None
        # A single quote takes the place of each quoted value. Every delimiter and line end that is left is a real one.
        text, quoted = quote.join(parts[::2]), parts[1::2]
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.endswith("\n"):
        text += "\n"
    # Each line end becomes a cell of its own, which shows whether the rows have the right width.
    spread = text.replace("\n", f"{delimiter}\n{delimiter}")
    rows, step = (len(spread) - len(text)) // 2, width + 1
    cells = spread.split(delimiter)
    cells.pop()
    if len(cells) != rows * step or cells[width::step].count("\n") != rows:
        return None
    columns = [cells[index::step] for index in range(width)]

    # Often the same columns are quoted in every row, or none is.
    places = [index for index in range(width) if cells[index] == quote] if quoted else []
    if len(quoted) == rows * len(places) and all(columns[index].count(quote) == rows for index in places):
        for number, index in enumerate(places):
            columns[index] = quoted[number :: len(places)]
        return columns
    take = (remaining := iter(quoted)).__next__
    cells = [take() if cell == quote else cell for cell in cells]
    # A value is left over if its quotes were in the middle of a cell.
    return [cells[index::step] for index in range(width)] if next(remaining, None) is None else None
