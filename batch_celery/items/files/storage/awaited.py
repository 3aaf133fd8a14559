"""Keeps a reader to the files that its job has waited for. The others there are loaded already, or not yet whole."""

from collections.abc import Collection

from batch_celery.errors import InputError
from batch_celery.model.arrivals import AwaitsFiles
from batch_celery.model.context import StepContext
from batch_celery.model.paths import would_match
from batch_celery.runtime.context import ClaimContext, claim_of


class AwaitedFiles:
    """Its names and patterns are absolute, or URLs without credentials. Of two waits for a file, the later counts."""

    def __init__(self, ctx: StepContext) -> None:
        steps = claim_of(ctx).job.steps.values() if isinstance(ctx, ClaimContext) else ()
        arrivals = [each for step in steps if isinstance(step, AwaitsFiles) and (each := step._arrival(ctx))]
        self._arrivals = sorted(arrivals, key=lambda each: each.order)
        self.found = {pattern: names for each in self._arrivals for pattern, names in each.found.items()}
        self._finders = {name: each for each in self._arrivals for names in each.found.values() for name in names}

    def check(self, entries: Collection[str]) -> None:
        """Fail if a file that one of these names or patterns leads to has changed since it was found."""
        patterns = [entry for entry in entries if "*" in entry or "?" in entry]
        read = {name for entry in entries for name in self.found.get(entry, [entry])}
        read |= {name for name in self._finders if any(would_match(each, name) for each in patterns)}
        for arrival in self._arrivals:
            if names := {name for name in read if self._finders.get(name) is arrival}:
                arrival.check(names)

    def if_missing(self, name: str) -> str:
        """See `InputFile.if_missing`."""
        if name not in self._finders:
            return ""
        return (
            "This instance found it while it waited, and a restart does not wait again. Put it back where every worker "
            "can see it, and restart. If it was sent again under another name, give that file this name."
        )

    def refuse_others(self, entry: str, names: Collection[str]) -> None:
        """For a pattern of the reader's own. A match cannot just be left out, since the job itself may have made it."""
        for arrival in reversed(self._arrivals):
            for pattern in arrival.found:
                awaited = {name for name in names if would_match(pattern, name)}
                if others := [name for name in awaited if self._finders.get(name) is not arrival]:
                    raise InputError(
                        f"{entry} matches {min(others)}, which the wait for {pattern} did not take. It may be loaded "
                        "already, or only partly written. Give the reader and the WaitForFile the same pattern."
                    )
                names = set(names) - awaited
