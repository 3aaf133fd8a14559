"""The signals that a process of the prefork pool receives."""

import signal

import billiard.common
import billiard.pool
from celery.exceptions import WorkerShutdown, WorkerTerminate


def is_shutdown(error: BaseException) -> bool:
    """Whether a signal raised this, as opposed to user code calling sys.exit()."""
    signalled = billiard.common._should_have_exited[0]
    return bool(signalled) or isinstance(error, WorkerShutdown | WorkerTerminate | KeyboardInterrupt)


def soft_time_limit_signal() -> int | None:
    """The signal that raises SoftTimeLimitExceeded in this process. None unless it belongs to a prefork pool."""
    number: int = billiard.pool.SIG_SOFT_TIMEOUT
    return number if signal.getsignal(number) is billiard.pool.soft_timeout_sighandler else None
