"""A Celery app with no batch jobs, for checking the fixtures themselves. Its broker is CELERY_BROKER_URL."""

from celery import Celery

app = Celery("plain", set_as_current=False)


@app.task(name="double", shared=False)
def double(number):
    print(f"doubled to {number * 2}")
