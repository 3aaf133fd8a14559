"""The format of `recorded/*.jsonl`: the rows and files that version 0.1.0 left behind.

A line is the name and text of a file, the name and columns of a table, or a row of the table before it.
A folder is written as <folder>. A time is written as <seconds> from the start of the recording.
"""

import json
import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import sqlalchemy as sa

FOLDER = Path(__file__).with_name("recorded")

_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?")


def dump(engines, folder, files, started):
    """The text of a recording. `engines` has a SQLAlchemy engine for each database, by name."""
    lines = [{"file": path.name, "text": path.read_bytes().decode()} for path in sorted(files)]
    for name, engine in engines.items():
        with engine.connect() as connection:
            for table in _tables(connection).values():
                rows = connection.execute(table.select().order_by(*table.primary_key or table.columns)).all()
                if rows and table.name != "batch_version":
                    lines += [{"database": name, "table": table.name, "columns": table.c.keys()}, *map(list, rows)]

    def relative(match):
        seconds = (datetime.fromisoformat(match[0]).replace(tzinfo=UTC) - started).total_seconds()
        # An earlier time is a job's own data.
        return match[0] if seconds < 0 else f"<{seconds:.3f}>"

    text = "".join(json.dumps(line, separators=(",", ":"), default=_plain) + "\n" for line in lines)
    return _TIME.sub(relative, text).replace(str(folder), "<folder>")


def load(kind, engines, folder, started):
    """Put the files in `folder`, and the rows in tables that exist already, as if recorded at `started`."""

    def absolute(match):
        return (started + timedelta(seconds=float(match[1]))).replace(tzinfo=None).isoformat()

    text = re.sub(r"<(\d+\.\d{3})>", absolute, path_of(kind).read_text()).replace("<folder>", str(folder))
    tables = []
    for line in map(json.loads, text.splitlines()):
        if isinstance(line, list):
            tables[-1]["rows"].append(line)
        elif "file" in line:
            (folder / line["file"]).write_bytes(line["text"].encode())
        else:
            tables.append(line | {"rows": []})
    for name, engine in engines.items():
        with engine.begin() as connection:
            existing = _tables(connection)
            for each in tables:
                if each["database"] == name:
                    _fill(connection, existing[each["table"]], each["columns"], each["rows"])


def path_of(kind):
    return FOLDER / f"{kind}.jsonl"


def _tables(connection):
    metadata = sa.MetaData()
    metadata.reflect(connection)
    return dict(sorted(metadata.tables.items()))


def _fill(connection, table, columns, rows):
    connection.execute(table.delete())  # The migration has given the repository an id of its own.
    rows = [{name: _typed(table.c[name], value) for name, value in zip(columns, row, strict=True)} for row in rows]
    connection.execute(table.insert(), rows)
    if connection.dialect.name == "postgresql" and (key := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, key.name)
        connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(key))))


def _plain(value):
    if isinstance(value, datetime):
        return (value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value).isoformat()
    return value.isoformat() if isinstance(value, date) else float(value)


def _typed(column, value):
    if value is not None and isinstance(column.type, sa.DateTime):
        return datetime.fromisoformat(value).replace(tzinfo=UTC)
    return date.fromisoformat(value) if value is not None and isinstance(column.type, sa.Date) else value
