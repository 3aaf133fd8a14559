"""Loading the recorded cases. README.md describes them."""

import json
import os
from pathlib import Path

OURS = Path(__file__).parent / "cases"
FOLDER = Path(os.environ.get("BATCH_CASES") or OURS).resolve()


def load(name, folder=FOLDER):
    lines = (folder / name).read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def sample(cases):
    return cases[::10]


def for_workers(cases):
    return [case for case in cases if not case["name"].startswith("random_") or case in sample(cases)]


def name_of(case):
    return case["name"]
