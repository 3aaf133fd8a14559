"""The signal that a chunk must be read again; see `chunk.repeats`."""


class Conflict(BaseException):
    """Saving the chunk would lose a change. It is not an Exception, since a retry or skip would keep a stale value."""

    def __init__(self, reason: str, *, item_by_item: bool = False) -> None:
        super().__init__(reason)
        self.item_by_item = item_by_item
        """Each item must be written before the next is processed."""
