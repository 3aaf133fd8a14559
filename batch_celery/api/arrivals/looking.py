"""One call of a `WaitForFile`: it looks at its path, and then waits, takes files or gives up."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from itertools import chain

import sqlalchemy as sa

from batch_celery.api.arrivals import inbox, verdicts
from batch_celery.api.arrivals.step import WaitForFile
from batch_celery.api.arrivals.verdicts import Verdict
from batch_celery.engine import loaded_files
from batch_celery.engine.loaded_files import Sighting, Taker
from batch_celery.errors import InputError, StorageUnavailable
from batch_celery.items.files.storage.base import InputFile
from batch_celery.model import times
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import resolve
from batch_celery.model.results import message_of
from batch_celery.model.settings import seconds
from batch_celery.model.waits import Wait
from batch_celery.repository.columns import now
from batch_celery.runtime.conclusions import End
from batch_celery.runtime.context import claim_of


class Look:
    """Times are by the database's clock, since each look may be on another worker."""

    def __init__(self, step: WaitForFile, ctx: StepContext) -> None:
        self._step, self._ctx, self._claim = step, ctx, claim_of(ctx)
        self._entries = inbox.entries(step, resolve(step.path, ctx), ctx)
        self._allows_loaded = resolve(step.allow_loaded, ctx)
        if not isinstance(self._allows_loaded, bool):
            raise InputError(
                f"The allow_loaded of step {step.name!r} must be True or False, but is {self._allows_loaded!r:.80}."
            )
        self._stable_for, self._every = (seconds(each, "", zero=True) for each in (step.stable_for, step.every))
        self._names: list[list[str]] = []
        """The files of each entry."""
        self._now = self.clock()
        if ctx.state.get("execution") != ctx.execution_id:  # A restart waits afresh.
            timeout = None if step.timeout is None else timedelta(seconds=seconds(step.timeout, "", zero=True))
            ctx.state.clear()
            ctx.state.update(execution=ctx.execution_id, deadline=None if timeout is None else self._now + timeout)
        self._deadline: datetime | None = ctx.state["deadline"]
        self._is_late = self._deadline is not None and self._now >= self._deadline

    def run(self) -> Wait | End | None:
        """What the tasklet returns."""
        try:
            result = self._look()
        except StorageUnavailable as error:
            if self._is_late:
                raise
            result = self._wait(message_of(error))
        return verdicts.conclude(self._claim, result) if isinstance(result, Verdict) else result

    def _look(self) -> Wait | Verdict | None:
        files: dict[str, InputFile] = {}
        stamps: dict[str, str] = {}
        for entry in self._entries:
            try:
                existing = entry.files.existing()
            except InputError as error:
                # A zip cannot be listed until its end has arrived.
                if self._is_late or ".zip/" not in entry.shown.lower():
                    raise
                return self._wait(message_of(error))
            found = {file.name: stamp for file in existing if (stamp := inbox.stamp_of(file)) is not None}
            files, stamps = files | {file.name: file for file in existing}, stamps | found
            self._names.append(list(found))
        with self._claim.reads.read() as connection:
            known = loaded_files.known_digests(connection, self._ctx.job_name, stamps)
        new = {name: stamp for name, stamp in stamps.items() if name not in known}
        unsettled = self._unless_stable(stamps, list(new))
        if missing := [entry for entry, names in zip(self._entries, self._names, strict=True) if not names]:
            if folder := next(filter(None, (entry.files.missing_folder() for entry in missing)), None):
                verdict = verdicts.no_folder(folder)
                return verdict if self._is_late else self._wait(verdict.problem)
            shown = missing[0].shown
            return verdicts.no_file(shown) if self._is_late else self._wait(f"{shown} is not there")
        if unsettled is not None:
            return unsettled
        sightings = {name: Sighting(name, stamps[name], digest) for name, digest in known.items()}
        for name, stamp in new.items():
            if (sighting := inbox.sight(files[name], stamp)) is None:
                return verdicts.still_growing(name) if self._is_late else self._wait(f"{name} is still being written")
            sightings[name] = sighting
        return self._choose(sightings, known)

    def _unless_stable(self, stamps: Mapping[str, str], new: list[str]) -> Wait | Verdict | None:
        """Only what this step has seen counts. A copy may keep the time of its original, and clocks differ."""
        state = self._ctx.state
        signature = loaded_files.key_of(repr(sorted(stamps.items())))
        has_changed, was_late = state.get("signature") != signature, state.get("late", False)
        if has_changed:
            state.update(signature=signature, since=self.clock())
        state["late"] = self._is_late
        left = self._stable_for - max(0.0, (self._now - state["since"]).total_seconds())
        if not new or left <= 0:
            return None
        what = verdicts.name_files(new)
        # A file that is there at the time-out gets the time to show that it is whole.
        if has_changed and was_late:
            return verdicts.still_growing(what)
        return Wait(min(left, self._every), f"{what} must stay unchanged for {self._stable_for:g} s")

    def _choose(self, sightings: Mapping[str, Sighting], known: Collection[str]) -> Wait | Verdict | None:
        with self._claim.reads.read() as connection:
            takers = loaded_files.takers(connection, self._ctx.job_name, {each.digest for each in sightings.values()})
        sent_again: Collection[str] = ()
        # While there are only leftovers, a look writes nothing.
        if len(known) < len(sightings) or not self._lacking(sightings, takers):
            takers, sent_again = inbox.record(self._claim, partial(self._take, sightings, known, takers))
        if lacking := self._lacking(sightings, takers):
            # The message names the first, and a file that has just come is the one to ask about.
            lacking.sort(key=lambda name: name not in sent_again)
            others = {name: takers[sightings[name].digest] for name in lacking}
            # A leftover may yet be replaced. A file that has just been sent again is the answer.
            repeats = [name for name in lacking if name in sent_again]
            if self._is_late or repeats:
                self._ctx.state["sent_again"] = repeats
                return verdicts.with_cause(verdicts.taken(self._ctx.job_name, others), repeats)
            return self._wait(f"it needs a new file. {verdicts.taken(self._ctx.job_name, others).problem}")
        found = {
            entry.shown: self._distinct(sightings[n] for n in names if self._is_free(takers.get(sightings[n].digest)))
            for entry, names in zip(self._entries, self._names, strict=True)
        }
        self._ctx.state.clear()
        self._ctx.state["files"] = [file.name for file in self._distinct(chain(*found.values()))]
        self._ctx.state["found"] = {entry: list(map(list, files)) for entry, files in found.items()}
        self._ctx.state["step_key"] = self._ctx.step_key
        return None

    def _distinct(self, files: Iterable[Sighting]) -> list[Sighting]:
        first: dict[str, Sighting] = {}
        for file in files:
            first.setdefault(file.name if self._allows_loaded else file.digest, file)
        return list(first.values())

    def _take(
        self,
        sightings: Mapping[str, Sighting],
        known: Collection[str],
        earlier: Mapping[str, Taker],
        connection: sa.Connection,
    ) -> tuple[dict[str, Taker], set[str]]:
        """Take what is free, if every entry then has a file. Returns the takers, and the files that nobody had seen."""
        job_name, step_key, takers = self._ctx.job_name, self._ctx.step_key, dict(earlier)
        # Nobody asked for a leftover of an abandoned instance to be loaded again, so it must be sent anew.
        wanted = [
            file for file in sightings.values() if file.name not in known or self._is_free(takers.get(file.digest))
        ]
        for file in sorted(wanted, key=lambda file: (file.digest, file.name)):
            takers[file.digest] = loaded_files.take(connection, self._claim.unit, step_key, file)
        # An earlier call may have died after it took a file that has since been replaced.
        kept = set() if self._lacking(sightings, takers) else {file.digest for file in wanted}
        loaded_files.keep_only(connection, job_name, step_key, kept)
        # Another instance may have seen a file just now.
        stamps = {file.name: file.stamp for file in wanted if file.name not in known}
        unseen = stamps.keys() - loaded_files.known_digests(connection, job_name, stamps)
        loaded_files.note_seen(connection, job_name, map(sightings.__getitem__, unseen))
        return takers, unseen

    def _is_free(self, taker: Taker | None) -> bool:
        return self._allows_loaded or taker is None or taker.step_key == self._ctx.step_key

    def _lacking(self, sightings: Mapping[str, Sighting], takers: Mapping[str, Taker]) -> list[str]:
        """The files of the entries that have only content which other instances took."""
        free = {name for name, file in sightings.items() if self._is_free(takers.get(file.digest))}
        return [name for names in self._names if free.isdisjoint(names) for name in names]

    def _wait(self, reason: str) -> Wait:
        if self._deadline is None:
            return Wait(self._every, reason)
        until = times.show(self._deadline, self._claim.reads.settings.timezone)
        left = (self._deadline - self._now).total_seconds()
        return Wait(min(self._every, left), f"{reason.rstrip('.')}. It gives up at {until}")

    def clock(self) -> datetime:
        with self._claim.reads.read() as connection:
            return connection.execute(sa.select(now())).scalar_one()
