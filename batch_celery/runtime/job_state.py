"""`ctx.job_state`: the job's shared values, with the changes that one step has made to them."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

from batch_celery.errors import StepError
from batch_celery.runtime.undo.state import snapshot_of


class JobState(UserDict[str, Any]):
    def __init__(self, stored: dict[str, Any], pending: dict[str, list[Any]], partition: str | None) -> None:
        self._stored, self._partition = stored, partition
        self._assigned = dict.fromkeys(pending)
        self.data = {key: copy.deepcopy(value) for key, value in stored.items() if key not in pending}
        self.data |= {key: value[0] for key, value in pending.items() if value}

    def __setitem__(self, key: str, value: Any) -> None:
        self._check_writable(key)
        self._assigned[key] = None
        self.data[key] = value

    def __delitem__(self, key: str) -> None:
        self._check_writable(key)
        del self.data[key]
        self._assigned[key] = None

    def copy(self) -> Any:
        return dict(self.data)

    def changes(self) -> dict[str, list[Any]]:
        """What was assigned, removed or changed in place, in the form of `Checkpoint.job_state`."""
        changed = [key for key, value in self.data.items() if key not in self._stored or value != self._stored[key]]
        for key in changed:
            self._check_writable(key)
        return {key: [self.data[key]] if key in self.data else [] for key in (*self._assigned, *changed)}

    def snapshot(self) -> Callable[[], None]:
        restore_data, restore_assigned = snapshot_of(vars(self), "data"), snapshot_of(vars(self), "_assigned")

        def restore() -> None:
            restore_data()
            restore_assigned()

        return restore

    def _check_writable(self, key: str) -> None:
        if self._partition is not None:
            raise StepError(
                f"Partition {self._partition!r} changed job_state[{key!r}], but partitions only read it. Write to "
                "ctx.state; later steps find that in ctx.steps[name].partitions."
            )
