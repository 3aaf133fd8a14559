import uuid

from django.db import models


class Customer(models.Model):
    name = models.CharField(max_length=50)
    email = models.CharField(max_length=100, unique=True, null=True)


class Tag(models.Model):
    name = models.CharField(max_length=50)


class Subscription(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE, null=True, related_name="subscriptions")
    tags = models.ManyToManyField(Tag, related_name="subscriptions")
    cents = models.IntegerField(default=1000)
    next_bill = models.DateField(null=True)
    times_billed = models.IntegerField(default=0)


class Invoice(models.Model):
    """Nothing in it is unique, so a repeated write shows as a second row."""

    subscription = models.ForeignKey(Subscription, models.CASCADE, related_name="invoices")
    cents = models.IntegerField(default=0)
    status = models.CharField(max_length=20, default="open")
    details = models.JSONField(default=dict)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)


class Category(models.Model):
    name = models.CharField(max_length=20)
    points = models.IntegerField(default=0)

    class Meta:
        ordering = ("-name",)


class Product(models.Model):
    """It has a field of most kinds."""

    sku = models.CharField(max_length=8, unique=True)
    barcode = models.IntegerField(unique=True, null=True)
    category = models.ForeignKey(Category, models.CASCADE, null=True, related_name="products")
    price = models.DecimalField(max_digits=6, decimal_places=2, null=True)
    stock = models.IntegerField(default=5)
    shelf = models.IntegerField(db_default=7)
    weight = models.FloatField(null=True)
    is_active = models.BooleanField(default=True)
    released = models.DateField(null=True)
    sold_at = models.DateTimeField(null=True)
    opens = models.TimeField(null=True)
    keeps = models.DurationField(null=True)
    token = models.UUIDField(null=True)
    picture = models.BinaryField(null=True)
    notes = models.TextField(default="")
    details = models.JSONField(default=dict)
    created_at = models.DateTimeField(auto_now_add=True)
    updated_at = models.DateTimeField(auto_now=True)


class Ticket(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    uses = models.IntegerField(default=0)


class Country(models.Model):
    code = models.CharField(primary_key=True, max_length=10)
    uses = models.IntegerField(default=0)


class Seat(models.Model):
    pk = models.CompositePrimaryKey("line", "number")
    line = models.CharField(max_length=5)
    number = models.IntegerField()
    uses = models.IntegerField(default=0)


class Company(Customer):
    """Its rows are in two tables."""

    staff = models.IntegerField(default=0)


class Article(models.Model):
    title = models.CharField(max_length=50)
    slug = models.CharField(max_length=50)
    views = models.IntegerField(default=0)

    def save(self, **options):
        self.slug = self.title.lower()
        super().save(**options)
