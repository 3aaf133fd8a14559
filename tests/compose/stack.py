"""The services of a Compose configuration as local processes.

Commands, environments and health checks come from the configuration, and the image's files, environment and working
directory from its Dockerfile. What differs from containers: addresses become free loopback ports, paths move into a
folder, the packages are this Python's, and PostgreSQL is set up here from the variables that its image would read.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psycopg
import yaml
from psycopg import sql

from tests.support.processes import ROOT, Process
from tests.support.servers import NotInstalled, Port, Postgres
from tests.support.servers.base import HOST, find_program
from tests.support.waiting import wait_until

PORTS = {"postgres": 5432, "redis": 6379, "flower": 5555}


def find_compose():
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return command
    raise NotInstalled("Compose is not installed (on Debian: apt-get install docker-compose)")


def configuration(compose, files, **variables):
    """What Compose makes of the files. A developer's own .env and variables are kept out."""
    env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | variables
    with tempfile.NamedTemporaryFile() as empty:
        command = [*compose, f"--env-file={empty.name}", *(f"--file={name}" for name in files), "config"]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    config = yaml.safe_load(done.stdout)
    # Version 1 lists a service even if no profile of it is active.
    config["services"] = {name: each for name, each in config["services"].items() if not each.get("profiles")}
    return config


def instructions(name):
    """The words of each Dockerfile instruction of that name."""
    lines = (ROOT / "workers" / "Dockerfile").read_text().splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{name} ")]


class PostgresWithPasswords(Postgres):
    def __init__(self):
        super().__init__()
        rules = f"host all postgres {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        self._settings["hba_file"] = self._write("pg_hba.conf", rules)


class Container:
    def __init__(self, stack, name, number):
        self.stack, self.service, self.name = stack, stack.services[name], f"{name}-{number}"
        self.cwd = stack.folder / self.name
        self.env = {"PATH": stack.path, "HOSTNAME": self.name, "FLOWER_ADDRESS": HOST}
        if "build" in self.service:
            self.env |= dict(word.split("=") for words in instructions("ENV") for word in words)
            self.env["PYTHONPATH"] = str(stack.folder) + self.env["PYTHONPATH"]
            self.cwd = stack.folder / volumes(self.service).get(instructions("WORKDIR")[-1][0], self.name)
        given = self.service.get("environment", {})
        self.env |= {key: stack.localised(value) for key, value in given.items() if value is not None}
        self.cwd.mkdir(exist_ok=True)

    def start(self):
        command = [self.stack.localised(word) for word in self.service["command"]]
        command += ["--bind", HOST] if command[0] == "redis-server" else []
        self.process = Process(command, self.stack.folder / f"{self.name}.log", env=self.env, cwd=self.cwd)
        self.stack.cleanup.callback(self.process.kill)
        return self

    def execute(self, *command):
        return subprocess.run(command, env=self.env, cwd=self.cwd, capture_output=True, text=True, timeout=120)

    def is_healthy(self):
        kind, *words = (self.stack.localised(word) for word in self.service["healthcheck"]["test"])
        return self.execute(*{"CMD": [], "CMD-SHELL": ["sh", "-c"]}[kind], *words).returncode == 0

    def wait_until_healthy(self, after_log=""):
        """`after_log` saves running a costly check before it can pass."""
        wait_until(lambda: not self.process.running or after_log in self.process.log(), what=f"{self.name} to start")
        wait_until(lambda: not self.process.running or self.is_healthy(), what=f"{self.name} to be healthy")
        assert self.process.running, self.process.log()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait()


class Stack:
    def __init__(self, config, folder):
        self.services, self.folder, self.cleanup = config["services"], folder, ExitStack()
        programs = [find_program("redis-cli", "redis-server"), find_program("pg_isready", "postgresql")]
        self.path = os.pathsep.join([*(str(Path(each).parent) for each in (sys.executable, *programs)), os.defpath])
        self.postgres = PostgresWithPasswords()
        self.cleanup.callback(self.postgres.close)
        self.ports = {name: self.cleanup.enter_context(Port()) for name in PORTS} | {"postgres": self.postgres.port}
        for *sources, target in instructions("COPY"):
            if target.startswith("/app"):
                shutil.copytree(ROOT / sources[0], f"{folder}{target}")

    def localised(self, text):
        for name, port in PORTS.items():
            text = re.sub(rf"\b{port}\b", str(self.ports[name]), text.replace(f"{name}:{port}", f"{HOST}:{port}"))
        return text.replace("$$", "$")

    def container(self, name, number=1):
        return Container(self, name, number)

    def start_postgres(self):
        given = self.services["postgres"]["environment"]
        user, database = sql.Identifier(given["POSTGRES_USER"]), sql.Identifier(given["POSTGRES_DB"])
        with psycopg.connect(self.postgres.start().url.replace("+psycopg", ""), autocommit=True) as connection:
            connection.execute(sql.SQL("CREATE USER {} SUPERUSER PASSWORD {}").format(user, given["POSTGRES_PASSWORD"]))
            connection.execute(sql.SQL("CREATE DATABASE {} OWNER {}").format(database, user))

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        self.cleanup.close()
        for log in sorted(self.folder.glob("*.log")) if error else ():
            error.add_note(f"{log.name}:\n{log.read_text()[-3000:]}")


def volumes(service):
    """Names by mount point. Version 1 gives them as text."""
    mounts = service.get("volumes", [])
    pairs = [each.split(":")[:2] if isinstance(each, str) else (each["source"], each["target"]) for each in mounts]
    return {target: source for source, target in pairs}
