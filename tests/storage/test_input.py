"""Input from URLs and open files: changes, outages, credentials, and URLs that a stranger chooses."""

import gzip
import io
import logging
import os
import random
import threading
from dataclasses import make_dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
from pyarrow import parquet

from batch_celery import Chunk, Flow, Param, Partitioned, Skip, Tasklet, WaitForFile, end
from batch_celery.errors import InputError, InvalidParameters, StepError, StorageUnavailable
from batch_celery.items import CsvReader, CsvWriter, FileOrUrl, byte_ranges, one_per_file
from batch_celery.items.arrow import ArrowCsvReader, ParquetReader
from tests.items.file_support import opened, read_all, read_chunk, save
from tests.storage.support import failing_once_at, on, run_to_the_end, table, zipped
from tests.support.servers import Port
from tests.support.servers.base import HOST
from tests.support.servers.storage import SECRET

WIDE = "id,text\n" + "".join(f"{number},{'x' * 1000}\n" for number in range(600))
"""Too large for the first fetch."""


def loading(reader, rows, *fail_at, **options):
    def write(items, ctx):
        rows.extend(int(item["id"]) for item in items)

    return Chunk("load", reader=reader, processor=failing_once_at(*fail_at), writer=write, size=2, **options)


def ids_of(reader, **options):
    return [int(row["id"]) for row in read_all(reader, **options)]


@pytest.fixture
def web():
    """A web server on loopback. It serves `web.body`, to a request that has the signature."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)  # A signed URL is valid for one method.

        def do_GET(self):
            if server.status != 200 or f"X-Amz-Signature={SECRET}" not in self.path:
                return self.send_error(server.status if server.status != 200 else 403)
            body, wanted = server.body, server.has_ranges and self.headers["Range"]
            self.send_response(206 if wanted else 200)
            if wanted:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(body)}")
                body = body[first : last + 1]
            if server.has_version:
                self.send_header("ETag", str(hash(server.body)))
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.status, server.has_ranges, server.has_version, server.body = 200, True, True, table([1, 2]).encode()
        server.handle_error = lambda *arguments: None  # fsspec hangs up once it has the headers.
        server.url = f"http://{HOST}:{server.server_port}/in.csv"
        server.signed = f"{server.url}?X-Amz-Signature={SECRET}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@on("memory", "s3", "sftp")
def test_a_pattern_finds_what_it_would_on_a_disk_and_sees_new_files(folder):
    for number, name in enumerate(["d [1]/b.csv", "d [1]/a.csv", "d [1]/.c.csv", "d [1]/x#1/d.csv", "d 1/e.csv"]):
        folder.put(name, table([number]))
    assert ids_of(CsvReader(folder / "d [1]/**/?.csv", **folder.options)) == [1, 0, 3]
    assert ids_of(reader := CsvReader(folder / "d [1]/*.csv", **folder.options)) == [1, 0]
    folder.put("d [1]/c.csv", table([9]))
    assert ids_of(reader) == [1, 0, 9]
    for name, message in {"z*.csv": "No file matches", "z.csv": "z.csv does not exist", "d 1": "not exist"}.items():
        with pytest.raises(InputError, match=message):
            read_all(CsvReader(folder / name, **folder.options))


@on("memory", "s3", "sftp")
@pytest.mark.parametrize("later", [WIDE.replace("xx", "xy"), "id\n"], ids=["same size", "shorter"])
def test_a_file_that_is_replaced_in_mid_read_gives_no_row_of_the_new_one(folder, later):
    with opened(CsvReader(folder.put("in.csv", WIDE), **folder.options)) as reader:
        read_chunk(reader, 5)
        folder.put("in.csv", later)
        with pytest.raises(InputError, match="has changed since this job began"):
            reader.read_into([], 600)


@on("memory", "s3")
@pytest.mark.parametrize(("name", "grid"), [("in.csv", 2), ("in.zip", None)])
def test_a_restart_takes_a_mended_object_and_refuses_another(sqlite_batch, folder, name, grid):
    def put(ids):
        return folder.put(name, zipped({"a.csv": table(ids)}) if "zip" in name else table(ids))

    step = loading(CsvReader(put(range(1, 9)), **folder.options), rows := [], 8)
    job = sqlite_batch.job("load", Partitioned(step, grid_size=grid) if grid else step)
    assert job.run().status == "FAILED"
    put([9, *range(2, 9)])
    assert "has changed in" in job.run().error.message
    put([*range(1, 8), 80, 81])
    assert job.run().status == "COMPLETED"
    assert sorted(rows) == [*range(1, 8), 80, 81]


@pytest.mark.parametrize("kind", ["url", "reader from a function", "open file", "a partition for each"])
def test_a_restart_notices_that_a_completed_step_read_another_version(sqlite_batch, folder, kind):
    url = folder.put("in.csv", table([1]))
    step = {
        "url": loading(CsvReader(url), []),
        "reader from a function": loading(lambda ctx: CsvReader(ctx.params.url), []),
        "open file": loading(CsvReader(lambda ctx: io.BytesIO(folder.files.cat_file(url))), []),
        "a partition for each": Partitioned(loading(CsvReader(Param("path")), []), one_per_file(folder / "*.csv")),
    }[kind]
    job = sqlite_batch.job("load", Flow(step, Tasklet("next", lambda ctx: 1 / 0)))
    job.run({"url": url})
    folder.put("in.csv", table([1]))
    assert job.run({"url": url}).error.type == "ZeroDivisionError"
    folder.put("in.csv", table([2]))
    assert "has changed since step 'load'" in job.run({"url": url}).error.message


@on("s3", "sftp")
def test_a_job_waits_for_new_content_on_a_server(sqlite_batch, folder):
    root, rows = [folder.url, f"{folder.url}-typo"], []
    wait = WaitForFile("wait", Param("path"), stable_for=0, timeout=0, within=root, **folder.options)
    load = loading(CsvReader(Param("path"), within=root, **folder.options), rows)
    job = sqlite_batch.job("load", Flow(wait).on(wait, {"COMPLETED": load, "*_*": end()}))

    def look(url=folder.url):
        return job.run({"path": f"{url}/*.csv"}, new=True).steps["wait"].exit_code

    assert (look(f"{folder.url}-typo"), look()) == ("NO_FOLDER", "NO_FILE")
    for name, number, code in [("a", 1, "COMPLETED"), ("b", 1, "ALREADY_LOADED"), ("c", 2, "COMPLETED")]:
        folder.put(f"{name}.csv", table([number]))
        assert look() == code
    assert rows == [1, 2]


@on("s3")
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_partitions_fetch_their_own_ranges(sqlite_batch, folder, s3, kind):
    texts = [random.Random(number).randbytes(1000).hex() for number in range(4000)]
    if kind == "csv":
        url = folder.put("in.csv", "id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
        reader = ArrowCsvReader(url, **folder.options)
    else:
        parquet.write_table(pa.table({"text": texts}), data := io.BytesIO(), row_group_size=1000)
        reader = ParquetReader(url := folder.put("in.parquet", data.getvalue()), **folder.options)
    size, found = folder.files.size(url), []
    step = Chunk("load", reader=reader, writer=lambda batch, ctx: found.extend(batch["text"].to_pylist()))
    partitioner = byte_ranges(reader, size=size // 4 + 1) if kind == "csv" else None
    run_to_the_end(sqlite_batch.job("load", Partitioned(step, partitioner, grid_size=4)))
    assert found == texts
    assert size <= s3.fetched(url) <= 2.2 * size


@pytest.mark.parametrize(("has_ranges", "has_version"), [(True, True), (False, True), (True, False)])
def test_a_signed_url_is_read_from_any_web_server(web, has_ranges, has_version):
    web.has_ranges, web.has_version = has_ranges, has_version
    web.body = WIDE.encode()
    assert ids_of(CsvReader(web.signed), grid=3, size=150, restart=True) == list(range(600))


def test_urls_that_differ_only_in_their_queries_are_different_files(web):
    assert ids_of(CsvReader([web.signed, f"{web.signed}&page=2", web.signed]), size=1, restart=True) == [1, 2, 1, 2]


@pytest.mark.parametrize(("status", "error"), [(503, StorageUnavailable), (404, InputError), (403, StepError)])
def test_an_outage_is_told_apart_from_bad_input(web, status, error):
    web.status = status
    with pytest.raises(StepError) as raised:
        read_all(CsvReader(web.signed))
    assert (raised.type, web.url in str(raised.value)) == (error, True)


def test_a_hiccup_is_tried_again_and_an_outage_is_never_skipped(sqlite_batch, folder, monkeypatch):
    real, errors = type(folder.files).cat_file, [ConnectionResetError()] * 5

    def cat_file(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(type(folder.files), "cat_file", cat_file)
    step = loading(CsvReader(folder.put("in.csv", table([1]))), rows := [], skip=Skip(Exception, limit=9))
    job = sqlite_batch.job("load", step)
    assert (job.run().error.type, job.run().status, rows) == ("StorageUnavailable", "COMPLETED", [1])


@pytest.mark.slow
def test_credentials_are_neither_stored_nor_logged(sqlite_batch, tmp_path, web, sftp, caplog):
    caplog.set_level(logging.INFO)
    web.body = table([1, "x", 3, 4]).encode()
    (sftp.root / "secret.csv").write_bytes(web.body)
    options = sftp.options | {"known_hosts": sftp.known_hosts}
    quiet = {name: value for name, value in options.items() if name != "password"}
    with_password = sftp.url.replace("@", f":{SECRET}@")
    with Port() as closed:
        readers = {
            "signed": partial(CsvReader, web.signed),
            "pattern": partial(CsvReader, f"{with_password}/secret*", storage_options=quiet),
            "options": partial(CsvReader, f"{sftp.url}/secret.csv", storage_options=lambda ctx: options),
            "refused": partial(CsvReader, web.signed.replace("X-Amz-Signature", "code")),
            "wrong": partial(CsvReader, f"{with_password}/x.csv".replace("@", "0@"), storage_options=quiet),
            "down": partial(CsvReader, f"http://user:{SECRET}@{HOST}:{closed}/in.csv?key={SECRET}"),
        }
        ends = {}
        for name, make in readers.items():
            step = loading(reader := make({"id": int}), [], skip=Skip(ValueError, limit=1))
            error = sqlite_batch.job(name, Partitioned(step, one_per_file(reader.path))).run().error
            ends[name] = error and error.type
    assert list(ends.values()) == [None, None, None, "StepError", "StepError", "StorageUnavailable"]
    assert SECRET not in caplog.text
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("test.sqlite3*") if path.is_file())
    assert web.url.encode() in stored
    assert SECRET.encode() not in stored


@pytest.mark.parametrize(
    "url",
    [f"sftp://me:{SECRET}@{HOST}/a.csv", f"http://me:a/?{SECRET}@{HOST}/a.csv", f"https://{HOST}/a.csv?sig={SECRET}"],
)
def test_a_launch_refuses_a_url_with_credentials(sqlite_batch, url):
    jobs = [
        sqlite_batch.job("load", loading(CsvReader(Param("path")), [])),
        sqlite_batch.job("export", Chunk("export", CsvReader("a.csv"), CsvWriter(Param("path")))),
        sqlite_batch.job("typed", Tasklet("any", print), params=make_dataclass("Upload", [("path", FileOrUrl)])),
    ]
    for job in jobs:
        with pytest.raises(InvalidParameters, match="parameters are stored") as raised:
            job.run({"path": url})
        assert SECRET not in str(raised.value)


@on("sftp")
def test_an_ssh_host_must_have_its_known_key(folder, sftp, tmp_path, monkeypatch):
    def read(**options):
        return ids_of(CsvReader(url, storage_options=sftp.options | options))

    url, known = folder.put("in.csv", table([1])), sftp.known_hosts.read_text()
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StepError, match=f"is unknown.* SHA256:.*ssh-keyscan -p {sftp.port} {HOST} >> {tmp_path}/.ssh"):
        read()
    (tmp_path / ".ssh").mkdir()
    save(tmp_path / ".ssh", known, "known_hosts")
    assert read() == [1]
    with pytest.raises(StepError, match="has changed to SHA256:"):
        read(known_hosts=save(tmp_path, known.strip()[:-8] + "A" * 8, "other"))
    for option in ("known_hosts", "key_filename"):
        with pytest.raises(StepError, match=f"The {option} in the storage_options of .* is not on this worker"):
            read(**{option: str(tmp_path / "typo")})


@pytest.mark.parametrize(
    "path", [Param("path"), lambda ctx: ctx.params["path"], lambda ctx: ctx.params["path"] + ".gz"]
)
def test_a_parameter_cannot_choose_the_host(web, path):
    with pytest.raises(InputError, match=f"within='http://{HOST}"), opened(CsvReader(path), path=web.url):
        pass
    allowed = CsvReader(path, within=web.url.removesuffix("in.csv"))
    with pytest.raises(StepError, match="HTTP status 403"), opened(allowed, path=web.url):
        pass


@pytest.mark.parametrize("path", ["memory://in2/a.csv", "memory://in/../a.csv", "memory://in/%2E%2E/a.csv", "link"])
def test_within_holds_against_other_spellings(tmp_path, monkeypatch, path):
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")
    os.symlink(save(tmp_path, table([1])), "link")
    with pytest.raises(InputError, match="is not within"):
        read_all(CsvReader(path, within=["memory://in", tmp_path / "in"]))


@pytest.mark.parametrize("url", ["simplecache::memory://a", "memory://a::file://b", "file://{}", "zip://a", "nope://a"])
def test_chained_and_special_protocols_are_refused(tmp_path, url):
    with pytest.raises(StepError, match=r"chained or special|knows no protocol"):
        read_all(CsvReader(url.format(save(tmp_path, table([1])))))


@pytest.mark.parametrize("kind", ["on a disk", "in memory", "zip", "unpacking", "Django"])
def test_an_open_file_is_read_and_resumed(sqlite_batch, tmp_path, kind):
    from django.core.files import File

    path, packed = save(tmp_path, text := table(range(9))), save(tmp_path, gzip.compress(text.encode()), "in.gz")
    archive = zipped({"a.csv": text})  # Once, since a zip holds the time.
    opener = {
        "on a disk": lambda ctx: path.open("rb"),
        "in memory": lambda ctx: io.BytesIO(text.encode()),
        "zip": lambda ctx: io.BytesIO(archive),
        "unpacking": lambda ctx: gzip.open(packed),  # noqa: SIM115
        "Django": lambda ctx: File(packed.open("rb"), "uploads/a.csv.gz"),
    }[kind]
    load, fail_once = Partitioned(loading(CsvReader(opener), rows := [], 3, 7), grid_size=2), failing_once_at(0)
    assert (
        run_to_the_end(sqlite_batch.job("load", Flow(load, Tasklet("next", lambda ctx: fail_once({"id": 0}) and None))))
        > 2
    )
    assert sorted(rows) == list(range(9))


def test_an_open_file_that_cannot_be_read_says_why(tmp_path):
    with save(tmp_path, "a\n").open() as text, pytest.raises(InputError, match="the mode 'rb'"):
        read_all(CsvReader(text))
    shared = io.BytesIO(b"a\n1\n")
    with pytest.raises(InputError, match="opens it at every call"):
        read_all(CsvReader(lambda ctx: shared), grid=2)
