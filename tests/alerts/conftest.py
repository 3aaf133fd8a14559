import pytest

from batch_celery import signals


@pytest.fixture
def connect():
    """Connects a receiver until the end of the test."""
    connected = []

    def connect(signal, receiver, sender=None):
        signal.connect(receiver, sender=sender)
        connected.append((signal, receiver, sender))

    yield connect
    for signal, receiver, sender in connected:
        assert signal.disconnect(receiver, sender)


@pytest.fixture
def heard(connect):
    """The name, the sender and the execution's id of each signal."""
    found = []
    for name in signals.__all__:
        connect(
            getattr(signals, name),
            lambda signal, sender, execution, **_: found.append((signal.name, sender, execution and execution.id)),
        )
    return found
