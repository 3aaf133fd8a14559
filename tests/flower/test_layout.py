"""The drawing of a flow."""

import itertools
import random

import pytest

from batch_celery import Decider, Flow, FlowStep, Split, Tasklet, end, fail, stop
from batch_celery.flower import flow
from batch_celery.flower.layout import Edge, arrange


def apart(one, other):
    beside = one.x + one.width <= other.x or other.x + other.width <= one.x
    return beside or one.y + one.height <= other.y or other.y + other.height <= one.y


@pytest.mark.parametrize("seed", range(30))
def test_no_box_or_label_of_a_random_graph_covers_another_or_leaves_the_picture(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 12)
    pairs = [(rng.randrange(node), node) for node in range(1, count)]
    pairs += [(rng.randrange(count), rng.randrange(count)) for _ in range(rng.randint(0, 6))]
    edges = [Edge(*pair, rng.choice(["", "*", "AGAIN"])) for pair in pairs]
    drawing = arrange({node: flow.box("x" * rng.randint(1, 50), "note", "") for node in range(count)}, edges)
    assert len(drawing.lines) == len(edges)
    assert all(apart(*pair) for pair in itertools.combinations(drawing.shapes, 2))
    for shape in drawing.shapes:
        assert 0 <= round(shape.x, 6) <= drawing.width - shape.width + 1e-6
        assert 0 <= round(shape.y, 6) <= drawing.height - shape.height + 1e-6


def test_every_kind_of_node_and_ending_is_drawn(sqlite_batch):
    fetch, review, sign, left, right, alert = (Tasklet(name, print) for name in ["f", "rev", "s", "l", "r", "a"])
    more, publish = Decider("more", print), FlowStep("publish", Flow(sign, Split(left, right)))
    table = {"AGAIN": fetch, "DONE": publish, "HOLD": stop(restart_at=review), "NONE": end(), "*": fail(after=alert)}
    job = sqlite_batch.job("all", Flow(fetch, more).on(more, table).chain(review, publish))
    texts = sorted(shape.text for shape in flow.draw(job.graph, {}, 1, {}).shapes)
    others = ["publish: flow, not run", "in parallel", "stop", "on restart", "end", "then fail"]
    assert texts == sorted(["f", "rev", "s", "l", "r", "a", "more", *table, *others])


def test_a_flow_of_two_thousand_steps_is_drawn_in_order():
    boxes = {node: flow.box(str(node), "", "") for node in range(2000)}
    drawing = arrange(boxes, [Edge(node, node + 1) for node in range(1999)])
    assert [int(shape.text) for shape in sorted(drawing.shapes)] == list(range(2000))
