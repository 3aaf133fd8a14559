"""A second attempt starts from the item, and from the state, as the first one found them."""

import array
import io
from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace
from xml.etree import ElementTree

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Flow, Partitioned, Retry, Skip, Tasklet, current_step


@dataclass(slots=True)
class Slotted:
    amounts: list


class Plain:
    def __init__(self, amounts):
        self.amounts = amounts


class Model(pydantic.BaseModel):
    amounts: list[int]


@dataclass(frozen=True)
class Frozen:
    amounts: list


class Base(orm.DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    balance = orm.mapped_column(sa.Integer)
    postings = orm.relationship("Posting", back_populates="account")


class Posting(Base):
    __tablename__ = "postings"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    account_id = orm.mapped_column(sa.ForeignKey("accounts.id"))
    account = orm.relationship(Account, back_populates="postings")


def amounts(item):
    return item.amounts


# How to make an item, and how to get at a sequence in it that holds 5.
SHAPES = {
    "slots": (lambda: Slotted([5]), amounts),
    "plain class": (lambda: Plain([5]), amounts),
    "pydantic": (lambda: Model(amounts=[5]), amounts),
    "frozen": (lambda: Frozen([5]), amounts),
    "namespace": (lambda: SimpleNamespace(amounts=deque([5])), amounts),
    "named tuple": (lambda: namedtuple("Row", "amounts")([5]), amounts),
    "nested": (lambda: {"a": [OrderedDict(b=(Slotted([5]),))]}, lambda item: item["a"][0]["b"][0].amounts),
    "bytes": (lambda: {"a": bytearray([5])}, lambda item: item["a"]),
    "counter": (lambda: Counter({0: 5}), lambda item: item),
}


def run(batch, items, writer, **options):
    return batch.job("job", Chunk("load", lambda ctx: items, writer, resume="count", **options)).run()


def failing_once(work):
    errors = [TimeoutError()]

    def call(*arguments):
        result = work(*arguments)
        if errors:
            raise errors.pop()
        return result

    return call


@pytest.mark.parametrize("shape", SHAPES)
def test_a_processor_and_a_writer_that_are_retried_change_their_item_once(sqlite_batch, shape):
    make, inside = SHAPES[shape]
    written = []

    def process(item):
        inside(item)[0] *= 10
        return item

    def write(items, ctx):
        inside(items[0])[0] += 1
        written.append(inside(items[0])[0])

    run(sqlite_batch, [make()], failing_once(write), processor=failing_once(process), retry=Retry(TimeoutError))

    assert written == [51, 51]


def test_fields_that_a_failed_attempt_set_or_deleted_go_back(sqlite_batch):
    seen = []

    def process(item):
        seen.append((item["slotted"].amounts, dict(vars(item["plain"])), item["self"] is item))
        del item["slotted"].amounts, item["plain"].amounts
        item["plain"].extra = item["self"] = None

    item = {"slotted": Slotted(1), "plain": Plain(2)}
    item["self"] = item
    run(sqlite_batch, [item], print, processor=failing_once(process), retry=Retry(TimeoutError))

    assert seen == [(1, {"amounts": 2}, True)] * 2


def test_streams_and_xml_go_back(sqlite_batch, tmp_path):
    (tmp_path / "in").write_text("on disk")
    seen = []

    def process(item):
        item["xml"][0].text += "0"
        seen.append((item["memory"].read(), item["file"].read(), item["xml"][0].text, list(item["rest"])))

    with (tmp_path / "in").open() as file:
        item = {"memory": io.StringIO("held"), "file": file, "xml": ElementTree.XML("<a><b>5</b></a>"), "rest": []}
        run(sqlite_batch, [item], print, processor=failing_once(process), retry=Retry(TimeoutError))

    assert seen == [("held", "on disk", "50", [])] * 2


@pytest.mark.parametrize("make", [lambda: (n for n in range(3)), lambda: iter([1, 2]), lambda: array.array("i", [1])])
def test_what_cannot_be_put_back_is_not_retried(sqlite_batch, make):
    process = failing_once(lambda item: item[0].pop() if hasattr(item[0], "pop") else sum(item[0]))

    execution = run(sqlite_batch, [[make()]], print, processor=process, retry=Retry(TimeoutError))

    assert "cannot be put back" in execution.error.message


def test_a_skipped_item_leaves_no_change_on_an_object_that_it_shares(sqlite_batch):
    total, written = Plain(0), []

    def process(item):
        item["total"].amounts += item["cents"]
        return 1 / item["divisor"]

    items = [{"total": total, "cents": cents, "divisor": cents != 20} for cents in (1, 20, 300)]
    skip = Skip(ZeroDivisionError, limit=1)
    run(sqlite_batch, items, lambda items, ctx: written.append(total.amounts), processor=process, skip=skip, size=3)

    assert written == [301]


def test_a_detached_object_goes_back_with_its_relations_and_their_history(sqlite_batch, sqlite_url):
    engine = sa.create_engine(sqlite_url, poolclass=sa.NullPool)
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(Posting(id=1, account=Account(id=1, balance=5)))
        session.commit()
        loaded = orm.joinedload(Posting.account).selectinload(Account.postings)
        posting = session.scalars(sa.select(Posting).options(loaded)).one()

    def process(posting):
        posting.account.balance *= 10
        Posting(account=posting.account)
        return posting

    def write(postings, ctx):
        ctx.session.add_all(postings)

    execution = run(sqlite_batch, [posting], write, processor=failing_once(process), retry=Retry(TimeoutError))

    with engine.connect() as connection:
        got = connection.execute(sa.text("SELECT balance, (SELECT count(*) FROM postings) FROM accounts")).all()
    assert (execution.error, got) == (None, [(50, 2)])


def test_a_list_in_memory_that_is_read_again_gives_its_items_unchanged(sqlite_batch):
    written = []

    def process(item):
        current_step().connection.execute(sa.text("CREATE TABLE IF NOT EXISTS t (n INTEGER)"))
        item.amounts *= 10
        return item

    def write(items, ctx):
        written.extend([100 // (item.amounts - 20) and item.amounts for item in items])

    items = [Plain(n) for n in (1, 2, 3)]
    run(sqlite_batch, items, write, processor=process, size=3, skip=Skip(ZeroDivisionError, limit=1))

    assert written == [10, 30]


CHANGES = {
    "append": lambda state, n: state.setdefault("seen", []).append(n),
    "extend": lambda state, n: state.setdefault("seen", []).__iadd__([n, n]),
    "top key": lambda state, n: state.update({str(n): n}),
    "sum by key": lambda state, n: (sums := state.setdefault("sums", {})).update(
        {str(n % 50): sums.get(str(n % 50), 0) + n}
    ),
    "group": lambda state, n: state.setdefault("groups", {}).setdefault(str(n % 40), []).append({"n": n}),
    "last entry": lambda state, n: state.setdefault("all", [[] for _ in range(40)])[-1].append(n),
    "every entry": lambda state, n: [each.append(n) for each in state.setdefault("all", [[] for _ in range(40)])],
    "through a copy": lambda state, n: dict(state.setdefault("all", {str(k): [] for k in range(40)}))["1"].append(n),
    "remove": lambda state, n: (left := state.setdefault("left", list(range(400)))).remove(n) or left.pop(),
    "pop key": lambda state, n: state.setdefault("left", dict.fromkeys(map(str, range(200)))).pop(str(n)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_large_state_keeps_nothing_of_skipped_items(sqlite_batch, change):
    def process(number):
        change(current_step().state, number)
        change(current_step().job_state, number)
        return 1 / (number % 7)

    execution = run(sqlite_batch, range(150), print, processor=process, size=60, skip=Skip(ZeroDivisionError, limit=99))

    expected = {}
    for number in filter(lambda n: n % 7, range(150)):
        change(expected, number)
    assert (execution.steps["load"].state, execution.job_state) == (expected, expected)


def test_a_variable_that_holds_a_large_part_of_the_state_stays_that_part(sqlite_batch):
    seen = []

    def process(number):
        current_step().state.setdefault("seen", seen)
        seen.append(number)
        return 1 / (number % 7)

    execution = run(sqlite_batch, range(1, 99), print, processor=process, skip=Skip(ZeroDivisionError, limit=99))

    assert execution.steps["load"].state == {"seen": [n for n in range(99) if n % 7]}


def test_the_state_is_not_gone_through_for_each_item(sqlite_batch):
    looks = Counter()

    class Watched(dict):
        def __getattribute__(self, name):
            looks[len(processed)] += 1
            return super().__getattribute__(name)

    def process(number):
        processed.append(number)
        current_step().state.setdefault("seen", []).append(Watched(n=number))

    processed = []
    run(sqlite_batch, range(500), print, processor=process, size=500, skip=Skip(ValueError, limit=1))

    assert looks[10] > 0
    assert looks[400] == 0


@dataclass
class Selection:
    ids: list = field(default_factory=lambda: [1, 2, 3])


@pytest.mark.parametrize(("model", "given"), [(None, {"ids": [1, 2, 3]}), (Selection, {})])
def test_a_change_to_a_parameter_reaches_no_other_step_or_partition(sqlite_batch, model, given):
    seen = []

    def work(ctx):
        seen.append(list(ctx.params.ids))
        ctx.params.ids.pop()

    flow = Flow(Tasklet("a", work), Partitioned(Tasklet("b", work), lambda *_: {"1": {}, "2": {}}))
    sqlite_batch.job("job", flow, params=model).run(given)

    assert seen == [[1, 2, 3]] * 3
