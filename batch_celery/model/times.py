"""Times, for people."""

from datetime import datetime, tzinfo


def show(when: datetime, zone: tzinfo) -> str:
    return f"{when.astimezone(zone):%Y-%m-%d %H:%M:%S %Z}"
