"""Adds batch jobs to Flower's /metrics."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from flower.views import monitor
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from batch_celery.alerts import lateness
from batch_celery.api.batch import BaseBatch
from batch_celery.model.nodes import NodeStatus
from batch_celery.model.results import describe
from batch_celery.model.status import Status
from batch_celery.queries import statistics
from batch_celery.schedules.lateness import overdue

log = logging.getLogger("batch_celery")

OTHER = "(other)"
"""The label of every job that Flower's app does not define. This keeps old job names from adding labels for ever."""

_TIMEOUT = 5.0
_UP = "# HELP batch_up Whether the batch database could be read\n# TYPE batch_up gauge\nbatch_up {}\n"


class Exporter(Collector):
    def __init__(self, batch: BaseBatch) -> None:
        self.batch = batch
        self._totals = statistics.RunningTotals(batch.repository)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._thread = ThreadPoolExecutor(1, "batch-metrics")
        self._thread.submit(self._totals.read)  # Counters start now. If this fails, they start at the first scrape.

    async def text(self) -> bytes:
        """Without the database the figures are left out, rather than stale or zero."""
        try:
            reading = asyncio.wrap_future(self._thread.submit(generate_latest, self._registry))
            return await asyncio.wait_for(reading, _TIMEOUT) + _UP.format(1).encode()
        except Exception as error:
            log.warning("The batch metrics could not be read. %s", describe(error))
            return _UP.format(0).encode()

    def collect(self) -> Iterator[Metric]:
        repository = self.batch.repository
        figures: dict[str, Counter[str]] = {job: Counter() for job in [*sorted(self.batch.jobs), OTHER]}
        stored = statistics.job_figures(repository, self._label)
        for job, found in stored.items():
            figures[job].update(found.statuses)
        for job, counts in self._totals.read().items():
            figures[self._label(job)].update(counts)

        # Not "job", which is Prometheus's own label for the target.
        executions = GaugeMetricFamily("batch_executions", "Stored executions", labels=["job_name", "status"])
        items = CounterMetricFamily("batch_items", "Items in committed chunks", labels=["job_name", "outcome"])
        takeovers = CounterMetricFamily("batch_takeovers", "Units taken from a lost owner", labels=["job_name"])
        for job, counts in figures.items():
            for status in Status:
                executions.add_metric([job, status.value], counts[status.value])
            for outcome in statistics.ITEMS:
                items.add_metric([job, outcome], counts[outcome])
            takeovers.add_metric([job], counts[statistics.TAKEOVERS])
        yield from (executions, items, takeovers)
        yield from self._timeliness(list(figures), stored)

        waiting, oldest = statistics.waiting(repository)
        yield GaugeMetricFamily("batch_waiting_units", "Units that are ready for a worker", waiting)
        yield GaugeMetricFamily("batch_oldest_waiting_seconds", "How long the oldest of them has waited", oldest)

        workers = Counter(node.status for node in self.batch.nodes() if node.is_worker)
        nodes = GaugeMetricFamily("batch_nodes", "Workers", labels=["status"])
        for state in NodeStatus:
            nodes.add_metric([state.value], workers[state])
        yield nodes

    def _timeliness(self, jobs: list[str], stored: dict[str, statistics.JobFigures]) -> Iterator[Metric]:
        late: defaultdict[str, list[lateness.Lateness]] = defaultdict(list)
        for job, found in lateness.by_job(self.batch.repository).items():
            late[self._label(job)].append(found)
        for job, seconds in overdue(self.batch.repository).items():
            late[self._label(job)].append(lateness.Lateness(0, seconds))
        yield _by_job(
            "batch_last_success_timestamp_seconds",
            "When the job last completed",
            {job: each.last_success.timestamp() for job, each in sorted(stored.items()) if each.last_success},
        )
        yield _by_job(
            "batch_oldest_running_seconds",
            "Time since the launch of the oldest execution that has not ended",
            {job: stored[job].running_for if job in stored else 0 for job in jobs},
        )
        yield _by_job(
            "batch_late_runs",
            "Stored runs that have missed their deadline",
            {job: sum(each.runs for each in late[job]) for job in jobs},
        )
        yield _by_job(
            "batch_overdue_seconds",
            "How far the oldest unfinished run is past its deadline",
            {job: max((each.overdue_by for each in late[job]), default=0) for job in jobs},
        )

    def _label(self, job_name: str) -> str:
        return job_name if job_name in self.batch.jobs else OTHER


def _by_job(name: str, meaning: str, values: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=["job_name"])
    for job, value in values.items():
        gauge.add_metric([job], value)
    return gauge


class Metrics(monitor.Metrics):  # type: ignore[misc]
    """Appends our metrics to Flower's. A collector in Flower's own registry would run SQL on the event loop."""

    def initialize(self, exporter: Exporter) -> None:
        self.exporter = exporter

    async def get(self) -> None:
        await super().get()
        self.write(await self.exporter.text())
