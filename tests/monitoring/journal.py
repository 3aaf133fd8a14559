"""What the app's processes have seen, in a file in their folder."""

import json
from pathlib import Path

# In two parts, since Sentry quotes the source code around each frame.
PASSWORD = "hunter" + "2"


def note(topic, /, **facts):
    with open("journal", "ab", buffering=0) as journal:
        journal.write(json.dumps([topic, facts]).encode() + b"\n")


def read(folder, topic, **wanted):
    path = Path(folder) / "journal"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [facts for name, facts in map(json.loads, lines) if name == topic and wanted.items() <= facts.items()]
