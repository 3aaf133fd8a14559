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
