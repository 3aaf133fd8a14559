"""Whatever a step had committed, and however the rest of its file is then edited, it ends with the file's rows."""

import gzip
import random
import re
from itertools import count

import pytest

from batch_celery.errors import InputError
from batch_celery.items import CsvReader, FixedWidthReader, JsonLinesReader
from batch_celery.items.arrow import ArrowCsvReader
from batch_celery.model.item_protocols import StoredPartition
from tests.items.file_support import context, opened, stored

LINE_ENDS = ["\n", "\r\n", "\r"]
FORMATS = {
    "csv": (lambda path, **options: CsvReader(path, footer=0, **options), "id,name", "{},é"),
    "quoted": (lambda path, **options: CsvReader(path, footer=0, **options), "id,name", '{},"a\n0,é\n"'),
    "arrow": (lambda path, **options: ArrowCsvReader(path, footer=0, **options), "id,name", "{},é"),
    "jsonl": (JsonLinesReader, None, '{{"id": {}}}'),
    "fixed": (
        lambda path, **options: FixedWidthReader(path, columns={"id": 6}, header_lines=1, footer=0, **options),
        "ID",
        "{:>6}",
    ),
}


def origins(reader, limit):
    """Read up to `limit` rows, whether the reader gives them singly or in batches."""
    read = 0
    while read < limit and (run := reader.read_run(limit - read)) is not None:
        read += len(run)
    return [reader.locate(index) for index in range(read)]


class Load:
    """A step over one file, which reads some rows of each partition and then fails."""

    def __init__(self, folder, chance, *, repeats):
        self.chance = chance
        make, self.header, self.template = FORMATS[chance.choice(list(FORMATS))]
        self.encoding = chance.choice(["utf-8", "utf-8", "cp1252", "utf-16"])
        self.line_end = chance.choice([*LINE_ENDS, "\n\n", "\r\r\n"])
        self.path = folder / chance.choice(["in.txt", "in.txt", "in.txt.gz"])
        self.ids = (chance.choice([1, 1, 1, 22]) if repeats else n for n in count(1))
        self.rows = [self.new_row() for _ in range(chance.randint(1, 40))]
        self.save()
        self.reader = make(self.path, encoding=self.encoding)
        self.reader.block_size = chance.choice([16, 1 << 15])
        grid = chance.choice([None, 2, 5, 40])
        plan = self.reader.partitions(context(), grid) if grid else {"": {}}
        self.plan = {name: StoredPartition(name, stored(values), None, False) for name, values in plan.items()}
        self.loaded = {name: [] for name in plan}

    def new_row(self):
        return self.template.format(next(self.ids))

    def save(self):
        lines = [self.header, *self.rows] if self.header else self.rows
        data = (self.line_end.join(lines) + self.chance.choice([self.line_end, ""])).encode(self.encoding)
        (draft := self.path.with_name("draft")).write_bytes(gzip.compress(data) if self.path.suffix == ".gz" else data)
        draft.replace(self.path)

    def run(self, *, to_the_end=False):
        """Returns the records that this run committed, as (line, text)."""
        partitions, records = list(self.plan.values()), []
        if "" not in self.plan:
            for name, checkpoint in self.reader.replan(context(), partitions).items():
                self.plan[name] = self.plan[name]._replace(checkpoint=stored(checkpoint), is_completed=False)
        for name, values, checkpoint, is_completed in list(self.plan.values()):
            if is_completed:
                continue
            with opened(self.reader, checkpoint, values) as running:
                for _ in range(999 if to_the_end else self.chance.choice([0, 0, 1, 3, 999])):
                    chunk = origins(running, size := self.chance.randint(1, 4))
                    records += [(origin.line, origin.record) for origin in chunk]
                    self.loaded[name] += [origin.record for origin in chunk]
                    checkpoint = stored(running.checkpoint()) if chunk else checkpoint
                    if len(chunk) < size:
                        is_completed = bool(name)
                        break
            self.plan[name] = StoredPartition(name, values, checkpoint, is_completed)
        return records

    def plain_read(self):
        with opened(self.reader) as running:
            return [(origin.line, origin.record) for origin in origins(running, 999)]

    def committed(self):
        """For each row of the file, whether it is committed."""
        left = {name: [] for name in self.plan}
        for name, values, checkpoint, is_completed in self.plan.values():
            if not is_completed:
                with opened(self.reader, checkpoint, values) as running:
                    left[name] = origins(running, 999)
        return [flag for name in self.plan for flag in [True] * len(self.loaded[name]) + [False] * len(left[name])]

    def mend(self):
        rows = []
        for row, is_committed in zip(self.rows, self.committed(), strict=True):
            if is_committed or self.chance.random() < 0.6:
                rows.append(row)
            else:
                rows += [self.new_row() for _ in range(self.chance.randrange(3))]
        self.rows = rows + [self.new_row() for _ in range(self.chance.choice([0, 0, 2]))] or [self.new_row()]
        if self.line_end in LINE_ENDS:  # An editor may change them all.
            self.line_end = self.chance.choice(LINE_ENDS)
        self.save()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.slow
def test_random_mends_end_with_a_plain_read_of_the_last_file(tmp_path, seed, repeats):
    chance = random.Random(seed)
    for _ in range(25):
        load = Load(tmp_path, chance, repeats=repeats)
        for _ in range(chance.randint(1, 4)):
            assert set(load.run()) <= set(load.plain_read())
            load.mend()
        assert set(load.run(to_the_end=True)) <= set(load.plain_read())
        assert [row for rows in load.loaded.values() for row in rows] == load.rows


@pytest.mark.parametrize("seed", range(4))
def test_a_random_change_to_a_committed_row_is_refused_with_its_lines(tmp_path, seed):
    chance = random.Random(seed)
    for _ in range(25):
        load = Load(tmp_path, chance, repeats=False)
        load.run()
        if not (committed := [index for index, flag in enumerate(load.committed()) if flag]):
            continue
        index = chance.choice(committed)
        line, row = load.plain_read()[index]
        same_length = re.sub(r"[1-9]", "0", row, count=1)
        load.rows[index : index + 1] = chance.choice([[same_length], [load.template.format(99999)], []])
        load.rows.append(load.new_row())
        load.save()
        with pytest.raises(InputError, match=rf"{load.path.name} has changed in") as refusal:
            load.run()
        first, last = re.search(r"lines? (\d+)(?: to (\d+))?", str(refusal.value)).groups()
        assert int(first) <= line <= int(last or first)
