from batch_celery import Chunk
from batch_celery.items import CsvReader


def test_a_file_marked_as_utf8_is_not_read_in_another_encoding(sqlite_batch, tmp_path):
    path = tmp_path / "names.csv"
    path.write_text("id,name\n1,é\n", encoding="utf-8-sig")
    rows = []
    step = Chunk("read", reader=CsvReader(path, encoding="cp1252"), writer=lambda items, ctx: rows.extend(items))

    error = sqlite_batch.job("names", step).run().error

    assert error.message == f"{path}, line 1: the file is marked as UTF-8, not cp1252. Leave encoding out."
    assert rows == []
