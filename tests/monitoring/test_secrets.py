"""What is secret by its name or type is hidden, and all else is shown as it is."""

import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, SecretBytes, SecretStr

from batch_celery import (
    AlreadyComplete,
    Chunk,
    Flow,
    InvalidParameters,
    NotIdentifying,
    Param,
    Partitioned,
    Skip,
    Tasklet,
)
from batch_celery.cli import views
from batch_celery.cli.output import Output
from batch_celery.items import CsvReader
from batch_celery.model.text import redact, redact_record
from tests.cli.conftest import cli  # noqa: F401

HARMLESS = [
    "https://api.example.com:8443/users?mail=bob@example.com",
    "https://api.example.com:8443?mail=bob@example.com",
    "https://api.example.com:8443/users/bob@example.com",
    "https://example.com?at=12:30&mail=bob@example.com",
    "sftp://bank:22/inbox/bob@example.com.csv",
    "redis://cache:6379/0,bob@example.com postgresql://db:5432/shop?user=bob@example.com",
    "<token_count>7</token_count> <password></password> Unexpected <token> here",
    "http://minio:9000/inbox/bob@example.com.csv sftp://bank:22/bob@example.com http://localhost:3000/@bob",
    "http://[::1]:8080/bob@example.com",
    '["http://a:8080","bob@example.com"]',
    "max_tokens=5 token_count=7 password_file=/run/pw page_token=abc reset_password=True api_key=None",
    "Unexpected token: '}' if token=='x'",
    "{'password': None, 'token': '', 'key': 'A-17'}",
]
SECRET = {
    "postgresql://me:hunter2@db:5432/x": "postgresql://me:***@db:5432/x",
    "redis://:12345@cache": "redis://:***@cache",
    "postgresql+psycopg://me:123/hunter2@db/x": "postgresql+psycopg://me:***@db/x",
    "https://me:123/hunter2@api/x": "https://me:***@api/x",
    "sftp://j.doe:123/hun/ter2@bank:22/x": "sftp://j.doe:***@bank:22/x",
    "sftp://me:2024/hunter2@bank/x": "sftp://me:***@bank/x",
    "<user>me</user><db:Password>hunter 2</db:Password>": "<user>me</user><db:Password>***</db:Password>",
    "amqp://me:hu/nt@e#r2@db/x": "amqp://me:***@db/x",
    "https://me:hunter2@api:8443/users?mail=bob@example.com": "https://me:***@api:8443/users?mail=bob@example.com",
    "amqp://a:one@h1;amqp://b:two@h2": "amqp://a:***@h1;amqp://b:***@h2",
    "https://x/y?api_key=hunter2&sig=hunter2&day=1": "https://x/y?api_key=***&sig=***&day=1",
    '{"password": "hunter \\" 2", "user": "me"}': '{"password": "***", "user": "me"}',
    "{'a': {'clientSecret': b'hunter2', 'pwd': 1234}}": "{'a': {'clientSecret': b'***', 'pwd': ***}}",
    "Conn(user='me', password='hunter 2')": "Conn(user='me', password='***')",
    "cut short: {'X-Api-Key': 'hunt": "cut short: {'X-Api-Key': '***",
    "sent Authorization: Bearer hunter2 twice": "sent Authorization: Bearer *** twice",
}


@pytest.mark.parametrize(("text", "shown"), [*zip(HARMLESS, HARMLESS, strict=True), *SECRET.items()])
def test_text(text, shown):
    assert redact(text) == redact(shown) == shown


def test_a_record_hides_the_cells_under_a_secrets_name():
    assert redact_record('bob;"a;b";x y', "user;API Key;note") == "bob;***;x y"
    assert redact_record("bob,hunter2", "user,note,password") == "***"
    assert redact_record('"bob",', "user,password") == '"bob",'
    assert redact_record('"bob",7,too many', "user,token_count") == '"bob",7,too many'


def test_a_path_whose_password_looks_like_a_port_is_refused(sqlite_batch):
    job = sqlite_batch.job("load", Chunk("load", CsvReader(Param("file")), lambda rows, ctx: None))
    with pytest.raises(InvalidParameters, match=r"names sftp://me@bank/a\.csv with a password"):
        job.launch({"file": "sftp://me:123/hunter2@bank/a.csv"})


def test_a_launch_warns_once_that_a_urls_credentials_are_stored(sqlite_batch, caplog):
    job, url = sqlite_batch.job("fetches", Tasklet("fetch", lambda ctx: None)), "https://me:hunter2@shop/a"
    harmless = {"page": "https://shop/a?day=1", "declared": SecretStr(url)}
    for _ in range(2):
        job.launch({"url": url, "more": {"urls": ["https://shop/b?sig=hunter2"]}, **harmless}, new=True)

    assert [each.args for each in caplog.records if "unencrypted" in each.message] == [
        ("fetches", "url"),
        ("fetches", "more"),
    ] and "hunter2" not in caplog.text
    # Following the advice starts no second instance.
    job.run({"url": url})
    with pytest.raises(AlreadyComplete):
        job.run({"url": SecretStr(url)})


def test_no_command_shows_a_secret(sqlite_batch, cli, tmp_path):  # noqa: F811
    @dataclass
    class Secrets:
        dsn: str = "amqp://me:hunter2@broker"
        api_key: str = "hunter2"

    def reject(row, ctx):
        raise ValueError("It is no good.")

    def fail(ctx):
        raise OSError("It is down.")

    (path := tmp_path / "users.csv").write_text("user,password\nbob,hunter2\n")
    load = Chunk("load", CsvReader(path), reject, skip=Skip(ValueError, limit=1))
    remember = Tasklet("remember", lambda ctx: ctx.job_state.update(token="hunter2"))
    shards = Partitioned(Tasklet("fail", fail), lambda ctx, size: {ctx.params.dsn: {}})
    execution = sqlite_batch.job("users", Flow(load, remember, shards), params=Secrets).run({"api_key": "hunter22"})
    commands = [["show", execution.id, "--partitions"], ["list"], ["jobs"], ["graph", "users"]]
    for words in [["skips", execution.id], *commands[:3], *([*each, "--json"] for each in commands)]:
        shown = cli(*words).out
        assert "***" in shown and "hunter2" not in shown, shown


def test_a_command_hides_a_secret_however_deep():
    given = {"conn": {"hosts": [{"password": ["a b"]}]}, "API_KEY": "a b", "pin": SecretStr("1"), "new_password": True}
    assert views.pairs(given) == "conn={'hosts': [{'password': '***'}]} API_KEY=*** pin=*** new_password=True"


class Login(BaseModel):
    pin: SecretStr


@dataclass
class Params:
    code: Annotated[SecretStr, Field(min_length=4)]
    login: Annotated[Login, NotIdentifying]
    seed: SecretBytes = b"hunter2"
    token: str = "hunter 2"


def test_a_secret_type_reaches_the_step_and_no_message(sqlite_batch, capsys):
    def use(ctx):
        seen.extend(each.get_secret_value() for each in (ctx.params.code, ctx.params.login.pin, ctx.params.seed))

    seen, given = [], {"code": "hunter2", "login": {"pin": "hunter3"}}
    job = sqlite_batch.job("pay", Tasklet("use", use), params=Params)
    execution = job.run(given)
    assert seen == ["hunter2", "hunter3", b"hunter2"]
    assert "hunter" not in views.pairs(execution.params)
    Output(as_json=True, no_color=True).result(dict(execution.params), [])
    assert json.loads(capsys.readouterr().out)["login"] == {"pin": "***"}
    with pytest.raises(AlreadyComplete, match=r"code=\*\*\*, seed=\*\*\*, token=\*\*\* has"):
        job.run(given)
    with pytest.raises(InvalidParameters, match=r"code='\*\*\*': ") as refusal:
        job.run(given | {"code": "hun"})
    assert list(refusal.value.problems) == ["code"]
    assert job.run(given | {"code": "hunter4"}).status == "COMPLETED"
