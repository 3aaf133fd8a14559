"""Seeded flow cases in the recorded form, with loops, stops and nesting, and with no `expect`."""

import random
from itertools import count

from tests.conformance import reference

# No two of these patterns tie on any of these codes.
PATTERNS = ["*", "COMPLETED", "COMPLETED*", "FAILED", "F*", "ODD", "O??", "STOPPED"]
CODES = ["COMPLETED WITH SKIPS", "ODD", "OLD", "FAILED", "FAILED BADLY", "STOPPED", "NOOP"]
TYPES = ["step"] * 6 + ["decider", "split", "split", "flow", "flow_step", "job_step"]


def random_case(seed, *, start_with=None):
    """A case that ends, together with what the reference expects of it."""
    rng = random.Random(seed)
    while True:
        maker = Maker(rng)
        case = {"name": f"seed_{seed}", "job": maker.job(0, start_with)}
        case["runs"] = [{"script": maker.script(trouble)} for trouble in (0.4, 0.3, 0.1, 0)]
        try:
            return case, reference.expected(case)
        except reference.Endless:
            continue


class Maker:
    def __init__(self, rng):
        self.rng, self.numbers, self.types = rng, count(), {}

    def job(self, depth, start_with=None):
        return {"restartable": self.rng.random() < 0.95, "flow": self.flow(depth, start_with)}

    def flow(self, depth, start_with=None):
        rng = self.rng
        names = [f"n{next(self.numbers)}" for _ in range(rng.randint(1, 4 - depth))]
        nodes, transitions = {}, []
        for name, successor in zip(names, [*names[1:], None], strict=True):
            kind, start_with = start_with or rng.choice(TYPES if depth < 2 else TYPES[:7]), None
            nodes[name] = self.node(name, kind, depth)
            if kind == "decider" or rng.random() < 0.5:
                transitions += self.table(name, successor, names)
            elif successor:
                nodes[name]["next"] = successor
        return {"start": names[0], "nodes": nodes, "transitions": transitions}

    def node(self, name, kind, depth):
        rng, node = self.rng, {"type": kind}
        self.types[name] = kind
        if kind.endswith("step") and rng.random() < 0.2:
            node["allow_start_if_complete"] = True
        if kind.endswith("step") and rng.random() < 0.15:
            node["start_limit"] = rng.randint(1, 2)
        if kind == "split":
            node["flows"] = [self.flow(depth + 1) for _ in range(rng.randint(2, 3))]
        elif kind in ("flow", "flow_step"):
            node["flow"] = self.flow(depth + 1)
        elif kind == "job_step":
            node["job"] = self.job(depth + 1)
        return node

    def table(self, name, successor, names):
        rng, onward = self.rng, self.rng.choice(PATTERNS[:3])
        for pattern in dict.fromkeys([onward, *rng.sample(PATTERNS, rng.randint(0, 3))]):
            if pattern == onward:
                then, node = rng.choice(["to", "to", "stop"]) if successor else "end", successor
            else:
                then, node = rng.choice(["to", "end", "fail", "stop"]), rng.choice(names)
            transition = {"from": name, "on": pattern, "then": then}
            if then in ("to", "stop"):
                transition["node"] = node
            if then != "to" and rng.random() < 0.3:
                transition["exit_code"] = rng.choice(CODES)
            yield transition

    def script(self, trouble):
        rng = self.rng
        outcomes = {"decider": CODES, "step": ["raise"] * 7 + ["complete", *(f"exit:{code}" for code in CODES)]}
        return {
            name: rng.choices(outcomes[kind], k=rng.randint(1, 2))
            for name, kind in self.types.items()
            if kind in outcomes and rng.random() < trouble
        }
