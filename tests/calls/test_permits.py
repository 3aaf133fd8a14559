"""How permits are spaced."""

import math
import time
from itertools import pairwise

from batch_celery import Rate
from batch_celery.engine import rates


def test_first_calls_share_the_time_that_is_left_free_for_connecting(sqlite_batch, monkeypatch):
    monkeypatch.setattr(rates, "_STRAIGHT_AWAY", math.inf)  # A busy machine must not look like a slow caller.
    permits, moments = rates.Permits(sqlite_batch.repository, Rate("fast", 2000, per=10), connections=100), []
    while len(moments) < 30:
        if (moment := permits.take()) is None:
            time.sleep(0.002)
        else:
            moments.append(moment)

    gaps = [later - earlier for earlier, later in pairwise(moments)]
    assert 0.005 < min(gaps) < rates._CONNECTING < max(gaps)
