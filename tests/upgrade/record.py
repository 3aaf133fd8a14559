"""Records what version 0.1.0 stores for the jobs in jobs.py, on each database: `python -m tests.upgrade.record`.

It needs the git history. The tests need only the recordings, so run it only after changing what is to be recorded.
"""

import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

from tests.support.processes import ROOT
from tests.support.servers import MariaDB, Postgres
from tests.upgrade import recordings
from tests.upgrade.databases import engines_of

RELEASE = "7199035"
SERVERS = {"sqlite": nullcontext, "postgresql": Postgres, "mysql": MariaDB}


def record(kind, server, folder):
    # Python looks in the current folder first, so every process that runs there imports the old package.
    archive = subprocess.run(["git", "archive", RELEASE, "batch_celery"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    url, step_url = (server.create_database() if server else f"sqlite:///{folder / name}.sqlite3" for name in "ab")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("BATCH_", "CELERY_"))}
    env |= {"UPGRADE_REPOSITORY": url, "UPGRADE_STEP_DATABASE": step_url, "UPGRADE_RECORDING": "1"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, [folder, ROOT]))
    started = datetime.now(UTC)
    if subprocess.run([sys.executable, "-m", "tests.upgrade.old_night"], cwd=folder, env=env).returncode:
        sys.exit("".join(log.read_text() for log in folder.glob("*.log")))

    engines = engines_of(url) | {"step": engines_of(step_url)["main"]}
    text = recordings.dump(engines, folder, [*folder.glob("*.csv"), *folder.glob(".*.part")], started)
    # Tracebacks and the names of nodes say where the recording was made.
    for path in (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), ROOT):
        text = text.replace(f"{path}/", "")
    recordings.path_of(kind).write_text(text.replace(f"@{socket.gethostname()}", "@localhost"))


if __name__ == "__main__":
    for kind in sys.argv[1:] or SERVERS:
        with SERVERS[kind]() as server, tempfile.TemporaryDirectory() as folder:
            record(kind, server, Path(folder).resolve())
        print(f"Recorded {recordings.path_of(kind).relative_to(ROOT)}.")
