"""ModelWriter stores what create() and save() would, or refuses."""

import dataclasses
import inspect
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pytest
from django import db
from django.db.models import F, Value, signals
from django.db.models.functions import Concat

from batch_celery import Chunk, Listener, Retry, Skip
from batch_celery.django import ModelWriter, QuerySetReader
from batch_celery.errors import DefinitionError
from batch_celery.items import CsvReader, MultiWriter, TableWriter
from tests.django.cases.items.item_jobs import (
    column,
    complete,
    failing_at,
    in_another_session,
    job_of,
    one_database,
    refusal,
    restart_until_complete,
    run,
    vendor,
)
from tests.django.project.billing.models import (
    Article,
    Category,
    Company,
    Country,
    Customer,
    Product,
    Seat,
    Subscription,
    Ticket,
)

REJECTED = Skip(db.IntegrityError, db.DataError, limit=20)
VALUES = {
    "price": Decimal("12.50"),
    "weight": 1 / 3,
    "is_active": False,
    "released": date(2026, 1, 2),
    "sold_at": datetime(2026, 10, 25, 1, 30, 0, 7, UTC),
    "opens": time(9, 30),
    "keeps": timedelta(2, 3, 4),
    "token": uuid.UUID(int=5),
    "picture": b"\x00\xff%s",
    "notes": "50% 'é'",
    "details": {"b": [1, None], "a": "x"},
}


@pytest.fixture
def products(database_url):
    categories = [Category.objects.create(name=name) for name in "ab"]
    Product.objects.bulk_create(Product(sku=str(n), category=categories[n % 2]) for n in range(8))
    return Product.objects.all()


def changing(action):
    def process(item):
        action(item)
        return item

    return process


def restock(product):
    product.stock += 1
    return product


def stored(product, names=VALUES):
    return {name: bytes(product.picture) if name == "picture" else getattr(product, name) for name in names}


def test_instances_dicts_and_dataclasses_are_inserted_with_defaults(batch):
    line = dataclasses.make_dataclass("Line", ["sku", "category"])
    category = Category.objects.create()
    items = [Product(sku="a", **VALUES), {"sku": "b", **VALUES}, line("c", category), {"SKU": "d", "id": 900}]
    run(batch, items, ModelWriter(Product))

    found = Product.objects.in_bulk(field_name="sku")
    assert stored(found["a"]) == stored(found["b"]) == VALUES
    assert (found["c"].category, found["d"].pk) == (category, 900)
    assert {(each.stock, each.shelf, bool(each.created_at and each.updated_at)) for each in found.values()} == {
        (5, 7, True)
    }
    assert Product.objects.create(sku="e").pk > 900


def test_a_files_text_is_parsed_and_bad_rows_are_skipped_alone(batch, tmp_path):
    lines = [
        "SKU,Price,Stock,Is Active,Released,Sold At,Details",
        'a,1.50,1,true,2026-01-02,2026-01-02T03:04:05Z,"{""a"": 1}"',
        "too long a sku,1,1,true,,,{}",
        "b,1.2345,1,true,,,{}",
        "c,10000,1,true,,,{}",
        "a,1,1,true,,,{}",
        "d,1,1.5,true,,,{}",
        "e,1,,true,,,{}",
        "f,1,99999999999999999999,true,,,{}",
        "g,,2,false,,,{}",
    ]
    (tmp_path / "in.csv").write_text("\n".join(lines) + "\n")
    execution = run(batch, CsvReader(tmp_path / "in.csv"), ModelWriter(Product), skip=REJECTED)

    assert [skip.line for skip in execution.skips()] == [3, 4, 5, 6, 7, 8, 9]
    assert column(Product, "sku", "price", "is_active", "released", "sold_at", "details") == [
        ("a", Decimal("1.50"), True, date(2026, 1, 2), datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), {"a": 1}),
        ("g", None, False, None, None, {}),
    ]


def test_new_rows_follow_their_new_parents_also_after_a_skip(batch):
    def family(number):
        category = Category(name=str(number))
        return [Product(sku=str(number % 5), barcode=number, category=category), category]

    execution = run(batch, list(range(6)), ModelWriter(Product), processor=family, skip=REJECTED)
    assert [skip.position for skip in execution.skips()] == [6]
    assert column(Product, "barcode", "category__name") == [(n, str(n)) for n in range(5)]
    assert Category.objects.count() == 5


def test_a_missing_parent_is_skipped_alone(batch):
    category = Category.objects.create()
    items = [{"sku": str(n), "category_id": category.pk + (n == 2)} for n in range(4)]
    run(batch, items, ModelWriter(Product), skip=REJECTED)
    assert column(Product, "sku") == ["0", "1", "3"]


def test_every_kind_of_field_is_updated_and_unchanged_rows_are_left(batch, products):
    before = column(Product, "created_at", "updated_at")
    fill = changing(lambda product: product.sku == "0" or vars(product).update(VALUES))
    run(batch, QuerySetReader(Product), ModelWriter(Product), processor=fill)

    assert [stored(each) for each in products.exclude(sku="0")] == [VALUES] * 7
    after = column(Product, "created_at", "updated_at")
    assert [(a[0] == b[0], a[1] == b[1]) for a, b in zip(before, after, strict=True)] == [(True, True)] + [
        (True, False)
    ] * 7

    empty = dict.fromkeys(VALUES.keys() - {"is_active", "notes", "details"})
    run(batch, QuerySetReader(Product), ModelWriter(Product), processor=changing(lambda each: vars(each).update(empty)))
    assert set(column(Product, *empty)) == {(None,) * len(empty)}


def test_changes_in_place_expressions_and_deferred_fields_survive_failures(batch, products):
    @changing
    def process(product):
        product.details.setdefault("log", []).append(1)
        product.shelf = F("shelf") + 1
        product.notes = Concat("notes", Value("%"))
        product.stock += 1  # It is deferred, and so is the next one.
        product.price = Decimal("0.125")

    reader = QuerySetReader(products.defer("stock", "price"))
    writer = MultiWriter(ModelWriter(Product), failing_at({2}, lambda items, ctx: None))
    job = job_of(
        batch, reader, writer, processor=failing_at({2, 3, 10}, process), size=3, retry=Retry(RuntimeError, limit=1)
    )
    restart_until_complete(job, 1)
    assert (
        column(Product, "details", "shelf", "notes", "stock", "price")
        == [({"log": [1]}, 8, "%", 6, Decimal("0.13"))] * 8
    )


def test_an_update_that_is_rejected_is_skipped_alone(batch, products):
    @changing
    def process(product):
        product.stock = F("stock") + 1
        product.sku = {"2": "123456789", "5": "0"}.get(product.sku, product.sku)

    execution = run(batch, QuerySetReader(Product), ModelWriter(Product), processor=process, skip=REJECTED)
    assert [skip.source for skip in execution.skips()] == [f"billing_product.id={products.get(sku=n).pk}" for n in "25"]
    assert column(Product, "sku", "stock") == [(str(n), 5 if n in (2, 5) else 6) for n in range(8)]


@pytest.mark.parametrize("deferred", [(), ("stock",)])
def test_concurrent_changes_are_kept(batch, products, deferred):
    changes = [lambda: products.filter(sku="0").update(stock=F("stock") + 10, shelf=1)]

    def process(product):
        restock(product)
        if changes:
            in_another_session(changes.pop())
        return product

    run(batch, QuerySetReader(products.defer(*deferred)), ModelWriter(Product), processor=process)
    assert column(Product, "stock", "shelf") == [(16, 1)] + [(6, 7)] * 7


def test_a_deleted_row_can_be_skipped(batch, products):
    def process(product):
        if product.sku == "0":
            in_another_session(products.filter(sku="0").delete)
        return restock(product)

    execution = run(
        batch,
        QuerySetReader(Product),
        ModelWriter(Product),
        processor=process,
        skip=Skip(Product.DoesNotExist, limit=1),
    )
    assert len(list(execution.skips())) == 1
    assert column(Product, "stock") == [6] * 7


@pytest.mark.parametrize("loading", ["select_related", "prefetch_related"])
def test_items_add_to_a_common_parent_and_a_skipped_one_does_not(batch, products, loading):
    def plain(product):
        product.category.points += 1
        product.sku = "0" if product.sku == "3" else product.sku

    def in_sql(product):
        product.category.points = F("points") + 10

    reader = QuerySetReader(getattr(products, loading)("category"))
    run(batch, reader, ModelWriter(Product), processor=changing(plain), skip=REJECTED, size=5)
    assert column(Category, "points") == [4, 3]
    run(batch, reader, ModelWriter(Product), processor=changing(in_sql), size=5)
    assert column(Category, "points") == [44, 43]


@one_database
def test_what_the_processor_saves_or_refreshes_is_not_saved_again(batch, products):
    @changing
    def process(product):
        product.category.points = F("points") + 1
        product.category.save()
        products.filter(pk=product.pk).update(stock=F("stock") + 1)
        product.refresh_from_db(fields=["stock"])
        product.stock *= 2

    run(batch, QuerySetReader(Product), ModelWriter(Product), processor=process)
    assert (column(Category, "points"), column(Product, "stock")) == ([4, 4], [12] * 8)


def test_other_kinds_of_primary_key_and_inherited_tables(batch):
    @changing
    def use(item):
        item.uses += 1

    seats = [{"line": line, "number": n} for line in "ab" for n in range(2)]
    for model, rows in [(Ticket, [{"uses": 0}] * 4), (Country, [{"code": each} for each in "abcd"]), (Seat, seats)]:
        run(batch, rows, ModelWriter(model, upsert=True))
        run(batch, QuerySetReader(model), ModelWriter(model), processor=use)
        assert column(model, "uses") == [1] * 4

    run(batch, [{"name": "a", "staff": 1}, Company(name="b")], ModelWriter(Company))
    grow = changing(lambda each: vars(each).update(name=each.name * 2, staff=each.staff + 1))
    run(batch, QuerySetReader(Company), ModelWriter(Company), processor=grow)
    assert sorted(column(Company, "name", "staff")) == [("aa", 2), ("bb", 1)]


def test_an_overridden_save_runs_unless_bulk_is_set(batch):
    def retitle(article):
        if article.title == "A":
            in_another_session(lambda: Article.objects.update(views=3))
        article.title += "X"
        return article

    run(batch, [{"title": "A"}], ModelWriter(Article))
    run(batch, [{"title": "B"}], ModelWriter(Article, bulk=True))
    assert column(Article, "slug") == ["a", ""]
    run(batch, QuerySetReader(Article), ModelWriter(Article), processor=retitle)
    assert column(Article, "slug", "views") == [("ax", 3), ("bx", 3)]


@one_database
def test_signals_are_sent_and_make_the_step_not_transferable(batch):
    calls = []

    def note(instance, created, **rest):
        calls.append((instance.code, created))

    def is_transferable(writer):
        return Chunk("step", reader=QuerySetReader(Country), writer=writer).is_built_in

    assert is_transferable(ModelWriter(Country))
    signals.post_save.connect(note, Country)
    try:
        assert (is_transferable(ModelWriter(Country)), is_transferable(ModelWriter(Country, bulk=True))) == (
            False,
            True,
        )
        run(batch, [{"code": "a"}, {"code": "a", "uses": 1}], ModelWriter(Country, upsert=True))
    finally:
        signals.post_save.disconnect(note, Country)
    assert calls == [("a", True), ("a", False)]


def test_an_upsert_applies_rows_in_order_and_keeps_what_they_leave_out(batch):
    old = Product.objects.create(sku="a", stock=1, barcode=1)
    items = [
        {"sku": "a", "price": "1.00"},
        {"sku": "b", "price": 2, "stock": 2},
        {"sku": "c", "barcode": 1},
        {"sku": "b", "price": 3},
        {"sku": "A", "price": 4},
    ]
    execution = run(batch, items, ModelWriter(Product, upsert="sku"), skip=REJECTED)

    assert [skip.position for skip in execution.skips()] == [3]
    expected = [("a", 4, 1), ("b", 3, 2)] if vendor() == "mysql" else [("a", 1, 1), ("b", 3, 2), ("A", 4, 5)]
    assert column(Product, "sku", "price", "stock") == expected
    new = Product.objects.get(pk=old.pk)
    assert (new.created_at, new.updated_at > old.updated_at) == (old.created_at, True)

    run(
        batch,
        [Product(sku="b", price=9), Product(sku="d", stock=0)],
        ModelWriter(Product, upsert="sku", fields=["price"]),
    )
    assert column(Product, "sku", "price", "stock")[1 :: len(expected) - 1] == [("b", 9, 2), ("d", None, 0)]


@one_database
def test_a_new_row_can_refer_to_an_upserted_instance(batch):
    old, again = Customer.objects.create(email="a"), Customer(email="a", name="new")
    run(batch, [[Subscription(customer=again), again]], ModelWriter(Customer, upsert="email", fields=["name"]))
    assert column(Subscription, "customer", "customer__name") == [(old.pk, "new")]


def test_an_upsert_does_not_replace_a_row_whose_id_it_generated(batch):
    following = Category.objects.create(name="old").pk + 1
    items = [{"id": "", "name": "a"}, {"id": following, "name": "b"}]
    assert "already generated" in refusal(batch, items, ModelWriter(Category, upsert=True), size=1)
    assert column(Category, "name") == ["old", "a"]


@one_database
def test_update_inserts_nothing(batch, products):
    items = [{"sku": "1", "stock": 0}, {"sku": "new", "stock": 0}]
    execution = run(batch, items, ModelWriter(Product, update="sku"), skip=Skip(Product.DoesNotExist, limit=1))
    assert [skip.error for skip in execution.skips()] == ["There is no Product with sku='new' to update."]
    assert column(Product, "stock") == [5, 0, 5, 5, 5, 5, 5, 5]


def test_partitions_that_can_share_a_key_run_in_order(batch, products):
    class FailsOnce(Listener):
        def __init__(self):
            self.after_chunk = failing_at({1}, lambda ctx: None)

    def statuses(rows, writer):
        job = job_of(batch, QuerySetReader(rows), writer, grid_size=3, listeners=[FailsOnce()])
        found = [each.status for each in job.run().steps["step"].partitions]
        complete(job)
        return found

    latest = products.values(code=F("category__name"), uses=F("id"))
    assert statuses(latest, ModelWriter(Country, upsert=True)) == ["FAILED", "STOPPED", "STOPPED"]
    assert column(Country, "uses") == column(Product, "pk")[-2:]
    copies = products.values("id", name=F("sku"))
    assert statuses(copies, ModelWriter(Category, upsert=True)) == ["FAILED", "COMPLETED", "COMPLETED"]


@one_database
def test_what_would_be_lost_in_silence_is_refused(batch, products):
    def filter_late(product):
        product.category.points += 1

    def renumber(product):
        product.pk += 100
        return product

    writer, reader = ModelWriter(Product), QuerySetReader(Product)
    assert "no field 'stok' to write (is it 'stock'?)" in refusal(batch, [{"stok": 1}], writer)
    assert "has auto_now_add" in refusal(batch, [{"created_at": VALUES["sold_at"]}], writer)
    assert "both name Product.category" in refusal(batch, [{"category": 1, "category_id": 1}], writer)
    assert "cannot tell what has changed" in refusal(batch, list(products), writer, processor=restock)
    copy = lambda product: Category(points=restock(product).stock)  # noqa: E731
    assert "cannot tell what has changed" in refusal(batch, list(products.all()), writer, processor=copy)
    assert "then returned None" in refusal(batch, reader, writer, processor=filter_late)
    assert "primary key of Product" in refusal(batch, reader, writer, processor=renumber)
    assert "return a new Category" in refusal(batch, reader, ModelWriter(Category))
    assert "fields=[...]" in refusal(batch, [Product(sku="0")], ModelWriter(Product, upsert="sku"))
    assert "no unique constraint on stock" in refusal(batch, [{"stock": 1}], ModelWriter(Product, upsert="stock"))
    assert "lacks 'sku'" in refusal(batch, [{"stock": 1}], ModelWriter(Product, upsert="sku"))
    with pytest.raises(DefinitionError, match="not both"):
        ModelWriter(Product, upsert=True, update=True)
    assert (column(Product, "stock"), column(Category, "points")) == ([5] * 8, [0, 0])


def update_in_bulk(products, ctx):
    Product.objects.bulk_update(products, ["stock", "price", "shelf", "details"])


@one_database
@pytest.mark.parametrize("writer", [ModelWriter(Product), update_in_bulk])
def test_a_forgotten_return_is_refused_unless_the_processor_has_saved(batch, products, writer):
    def forget(product):
        product.stock += 1

    def forget_some(product):
        product.details["seen"] = True
        return product if product.sku != "0" else None

    def save(product):
        restock(product).save()

    def update(product):
        products.filter(pk=product.pk).update(stock=restock(product).stock)

    reader = QuerySetReader(Product)
    assert "changed Product.stock and then returned None" in refusal(batch, reader, writer, processor=forget)
    assert "changed Product.details and then returned None" in refusal(batch, reader, writer, processor=forget_some)
    run(batch, reader, writer, processor=save)
    run(batch, reader, writer, processor=update)
    assert column(Product, "stock", "details") == [(7, {})] * 8


def test_a_changed_instance_may_be_copied_to_another_table(batch, products):
    reader = QuerySetReader(Product.objects.only("stock"))
    with db.connection.cursor() as cursor:
        cursor.execute("CREATE TABLE stock_copy (id integer, stock integer)")
        try:
            run(batch, reader, TableWriter("stock_copy"), processor=restock)
            cursor.execute("SELECT stock FROM stock_copy")
            assert list(cursor.fetchall()) == [(6,)] * 8
        finally:
            cursor.execute("DROP TABLE stock_copy")
    assert set(products.values_list("stock", flat=True)) == {5}


def test_a_writer_function_that_writes_sql_must_save_the_changes_too(batch, products):
    def add_rows(items, ctx):
        Category.objects.bulk_create(Category(name=each.sku) for each in items)

    @changing
    def raise_by_sql(product):
        product.stock = F("stock") + 1

    @changing
    def change_little(product):
        product.stock, product.shelf, product.price = "5", F("shelf") * 1, product.price + Decimal("0.001")
        product.details["seen"] = True

    reader, exported = QuerySetReader(Product), []
    for processor in (restock, raise_by_sql):
        assert "Product.stock was changed on a loaded" in refusal(batch, reader, add_rows, processor=processor)
    late_ones = lambda product: restock(product).stock if product.sku > "5" else restock(product) and None  # noqa: E731
    run(batch, reader, lambda items, ctx: exported.extend(items), processor=late_ones, size=2)
    assert (exported, Category.objects.count()) == ([6, 6], 2)
    products.update(price=1)
    run(batch, reader, update_in_bulk, processor=change_little)
    run(batch, reader, update_in_bulk, processor=raise_by_sql)
    assert column(Product, "stock", "details") == [(6, {"seen": True})] * 8


@one_database
def test_a_change_to_a_parent_that_was_loaded_before_the_writer_opened_is_refused(batch, products):
    @changing
    def reward(product):
        product.category.points += 1

    reader = QuerySetReader(lambda ctx: Category.objects.get(name="a").products.all())
    assert "cannot tell what has changed" in refusal(batch, reader, ModelWriter(Product), processor=reward)
    run(batch, reader, ModelWriter(Product), processor=restock)
    assert column(Product, "stock") == [6, 5] * 4


@one_database
def test_a_save_is_noticed_if_a_library_has_wrapped_the_models_save_base(batch, products, monkeypatch):
    save_base = inspect.unwrap(Product.save_base)
    monkeypatch.setattr(Product, "save_base", lambda self, **options: save_base(self, **options))

    @changing
    def process(product):
        product.stock = F("stock") + 1
        product.save()

    run(batch, QuerySetReader(Product), ModelWriter(Product), processor=process)
    assert column(Product, "stock") == [6] * 8


@one_database
def test_the_callback_of_an_item_that_is_skipped_at_the_write_does_not_run(batch):
    called = []

    def process(number):
        db.transaction.on_commit(lambda: called.append(number))
        return Product(sku=str(number % 2))

    run(batch, [0, 1, 2], ModelWriter(Product), processor=process, skip=REJECTED)
    assert (column(Product, "sku"), called) == (["0", "1"], [0, 1])


@pytest.mark.parametrize("as_dicts", [False, True])
def test_a_string_in_a_json_field_stays_a_string_in_a_copy(batch, products, as_dicts):
    products.update(details="12")

    def copy(item):
        (item if as_dicts else vars(item)).update(id=None, sku=uuid.uuid4().hex[:8])
        return item

    if as_dicts:
        run(batch, QuerySetReader(products.values("details")), ModelWriter(Product), processor=copy)
    else:
        run(batch, list(products), TableWriter(Product._meta.db_table), processor=copy)

    assert column(Product, "details") == ["12"] * 16


@pytest.mark.parametrize("text", ["12", ""])
def test_a_string_that_a_processor_copies_out_of_a_json_field_stays_as_it_is(batch, products, text):
    products.update(details=text)

    def copy(product):
        return {"sku": f"c-{product.pk}", "notes": product.details, "details": product.details}

    run(batch, QuerySetReader(products), ModelWriter(Product), processor=copy)

    assert list(Product.objects.filter(sku__startswith="c-").values_list("notes", "details")) == [(text, text)] * 8
