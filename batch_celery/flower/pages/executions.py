"""The list of executions."""

import shlex
from collections import Counter
from functools import partial
from typing import Any

from batch_celery.errors import InvalidParameters
from batch_celery.flower import listing
from batch_celery.flower.guards import Page
from batch_celery.model.param_words import parse_params
from batch_celery.model.status import RUNNING_STATUSES, Status
from batch_celery.model.text import without_secrets
from batch_celery.queries import statistics, summaries
from batch_celery.queries.execution_search import Search, end_of, start_of
from batch_celery.repository.columns import clock

_STATUSES = {"": (), "RUNNING": RUNNING_STATUSES} | {
    status.value: (status,) for status in Status if not status.is_running
}


class Executions(Page):
    async def get(self) -> None:
        given = {name: self.get_query_argument(name, "") for name in ("job", "status", "params", "since", "until")}
        given["status"], before = given["status"].upper(), self.whole_number("before")
        if given["status"] not in _STATUSES:
            known = ", ".join(filter(None, _STATUSES))
            self.refuse(400, f"status must be one of {known}, but is {given['status'][:50]!r}.")
            return
        found = await self.in_thread(self._read, given, before)
        self.set_status(400 if found["problem"] else 200)
        again = partial(self.link, "executions", **given)
        self.render("batch_executions.html", given=given, again=again, before=before, brief=listing.brief, **found)

    def _read(self, given: dict[str, str], before: int | None) -> dict[str, Any]:
        repository = self.batch.repository
        with repository.read() as connection:
            now = clock(connection)
        jobs = sorted({*self.batch.jobs, *statistics.job_names(repository), given["job"]} - {""})
        page = {
            "now": now,
            "jobs": jobs,
            "problem": None,
            "rows": [],
            "more": False,
            "counts": dict.fromkeys(_STATUSES),
        }
        try:
            return page | self._search(given, before)
        except InvalidParameters as error:  # The form stays, so that the mistake can be mended.
            return page | {"problem": str(error)}

    def _search(self, given: dict[str, str], before: int | None) -> dict[str, Any]:
        repository, zone, job = self.batch.repository, self.batch.settings.timezone, given["job"] or None
        since, until = start_of(given["since"] or None, "since", zone), end_of(given["until"] or None, "until", zone)
        params, statuses, size = _parsed(given["params"]), _STATUSES[given["status"]], self.page_size
        found = self.batch.executions(
            job, status=statuses, params=params, since=since, until=until, before=before, limit=size + 1
        )
        # The list must not confirm a guess of a secret, and only an execution knows which have a secret's type.
        found = [each for each in found if not _has_secret({name: each.record.params.get(name) for name in params})]
        page = {"rows": summaries.summarise(repository, [each.record for each in found[:size]]), "more": found[size:]}
        if params:  # Counting by parameter would read the whole history.
            return page
        counts = Counter(Search(job, (), None, since, until, None).count_by_status(repository))
        return page | {
            "counts": {key: sum(counts[each] for each in among or Status) for key, among in _STATUSES.items()}
        }


def _parsed(text: str) -> dict[str, Any]:
    """The words of `celery batch list --param`."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InvalidParameters(f'{error} in the parameters. Write them like day=2026-03-02 name="O\'Brien".') from None
    if _has_secret(params := parse_params(words)):
        raise InvalidParameters("Executions cannot be found by a secret. Filter by another parameter.")
    return params


def _has_secret(params: dict[str, Any]) -> bool:
    return bool(without_secrets(params) != params)
