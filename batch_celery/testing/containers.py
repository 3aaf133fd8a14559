"""Local processes in the place of pytest-celery's containers, so that its fixtures need no Docker."""

import signal as signals
from typing import Any

from pytest_celery import CeleryTestContainer  # type: ignore[import-untyped]

from batch_celery.testing.process import LocalProcess


class LocalContainer(CeleryTestContainer):  # type: ignore[misc]
    """`url` is a broker's or a backend's. The process is ready once it has logged `ready_prompt`."""

    def __init__(self, process: LocalProcess, ready_prompt: str = "ready.", *, url: str | None = None) -> None:
        self.process, self._prompt, self._url = process, ready_prompt, url
        self.ready()

    @property
    def name(self) -> str:
        return self.process.name

    @property
    def id(self) -> str:
        """pytest-celery makes a node's host name of this."""
        return "localhost"

    @property
    def status(self) -> str:
        return "running" if self.process.running else "exited"

    @property
    def celeryconfig(self) -> dict[str, Any]:
        return {"url": self._url, "host_url": self._url}

    def worker_name(self) -> str:
        return self.name.partition("@")[0]

    def ready(self) -> bool:
        self.process.wait_for_log(self._prompt)
        return self.process.running

    def logs(self) -> str:
        return self.process.log()

    def reload(self) -> None:
        """Nothing is cached."""

    def kill(self, signal: str | int = "SIGKILL") -> None:
        number = signals.Signals[signal] if isinstance(signal, str) else signal
        if number == signals.SIGKILL:
            self.process.kill()
        else:
            self.process.send_signal(number)

    def restart(self, timeout: float = 10) -> None:
        self.process.stop(timeout)
        self.process.start()
        self.ready()

    def teardown(self) -> None:
        self.process.kill()
