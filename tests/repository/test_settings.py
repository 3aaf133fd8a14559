import re
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

import pytest
from celery import Celery

from batch_celery import Batch, ConfigurationError
from batch_celery.model.settings import Settings


def settings(broker="batch://", **conf):
    app = Celery("test", broker=broker, set_as_current=False)
    app.conf.update(conf)
    return Batch(app).settings


def test_the_settings_page_gives_every_default():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    stated = dict(re.findall(r"^\| `batch_(\w+)` \| ([^|]+) \|", page, re.MULTILINE))

    assert set(stated) == {each.name for each in fields(Settings)} - {"has_broker", "prefetch_multiplier", "timezone"}
    for each in fields(Settings):
        if each.type in (int, float) and each.name in stated:
            assert float(stated[each.name]) == each.default


def test_the_environment_overrides_the_config_and_durations_may_be_timedeltas(monkeypatch):
    monkeypatch.setenv("BATCH_REMOVE_AFTER", "90")

    found = settings(batch_remove_after=60, batch_unreachable_after=timedelta(minutes=1))

    assert (found.remove_after, found.unreachable_after) == (90, 60)


@pytest.mark.parametrize(
    ("conf", "complaint"),
    [
        ({"batch_heartbeat_interval": 6}, "at least twice"),
        ({"batch_remove_after": 5}, "at most batch_remove_after"),
        ({"batch_poll_interval": "soon"}, "batch_poll_interval must be a positive number"),
        ({"batch_rescue_after": 0}, "batch_rescue_after must be a positive number"),
        ({"batch_max_takeovers": -1}, "whole number"),
        ({"batch_mode": "broker"}, "is not a broker"),
        ({"batch_database_url": "sqlite://"}, "SQLite file"),
        ({"broker": "memory://"}, "batch_database_url is not set"),
    ],
)
def test_settings_that_cannot_work_are_refused(conf, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        settings(**conf)
