"""OpenTelemetry spans. An execution stores the context of its launch's span, and each claim's span is a child of that.

Nothing here imports OpenTelemetry before the app has. An app that traces must have imported it, to set up a provider.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import sqlalchemy as sa

from batch_celery.engine.repository import Repository, RepositoryTransaction
from batch_celery.engine.units import Unit
from batch_celery.model.raising import contextmanager
from batch_celery.model.results import Counts, Failure, Outcome
from batch_celery.model.text import redact
from batch_celery.repository.schema import executions

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer


def is_on() -> bool:
    """Whether the app has set up OpenTelemetry in this process."""
    if "opentelemetry.trace" not in sys.modules:
        return False
    from opentelemetry import trace

    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class LaunchSpan:
    """The span of a launch. It is exported only if `end` is called."""

    def __init__(self, job_name: str, within: str | None = None) -> None:
        """`within` is the stored context of a trace that the launch belongs to, whoever makes it."""
        self.context = within
        """What the execution stores."""
        self._span: Span | None = None
        if is_on():
            attributes = {"batch.job_name": job_name}
            self._span = _tracer().start_span(f"launch {job_name}", _load(within), attributes=attributes)
            self.context = _dump(self._span)

    def end(self, execution_id: int) -> None:
        if self._span is not None:
            self._span.set_attribute("batch.execution_id", execution_id)
            self._span.end()


@contextmanager
def claim_span(repository: Repository, unit: Unit) -> Iterator[Span]:
    """The current span while a claim runs. Call this only if `is_on()`."""
    from opentelemetry import trace

    attributes: dict[str, str | int] = {
        "batch.execution_id": unit.execution_id,
        "batch.job_name": unit.job_name,
        "batch.step_name": unit.step_name,
        "batch.attempt": unit.attempt,
    }
    if unit.partition_name is not None:
        attributes["batch.partition_name"] = redact(unit.partition_name)
    # Celery's instrumentation may have a span for the task. In database mode that is the root of another trace.
    outer = trace.get_current_span().get_span_context()
    with _tracer().start_as_current_span(
        f"{unit.job_name}.{unit.step_name}",
        _load(_context_of(repository, unit.execution_id, unit.job_name)),
        trace.SpanKind.CONSUMER,
        attributes,
        [trace.Link(outer)] if outer.is_valid else [],
        # OpenTelemetry would record the exception with its passwords.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            _record_failure(span, Failure.of(error))
            raise


def record_result(span: Span, result: str, counts: Counts, outcome: Outcome | None) -> None:
    span.set_attribute("batch.status", result if outcome is None else outcome.status.value)
    span.set_attributes({f"batch.{name}": getattr(counts, name) for name in ("read", "written", "filtered", "skipped")})
    if outcome is not None:
        span.set_attribute("batch.exit_code", outcome.exit_code)
        if outcome.error is not None:
            _record_failure(span, outcome.error)


def _record_failure(span: Span, failure: Failure) -> None:
    from opentelemetry.trace import StatusCode

    span.set_status(StatusCode.ERROR, str(failure))
    span.set_attribute("error.type", failure.type)
    details = {"type": failure.type, "message": failure.message, "stacktrace": failure.traceback or ""}
    span.add_event("exception", {f"exception.{name}": value for name, value in details.items()})


@lru_cache(maxsize=64)
def _context_of(repository: Repository, execution_id: int, job_name: str) -> str | None:
    """The stored context. If the launcher did not trace, the first claim that does starts the trace for all."""
    is_this = executions.c.id == execution_id
    query = sa.select(executions.c.trace_context).where(is_this)
    with repository.read() as connection:
        if stored := connection.scalar(query):
            return str(stored)
    span = LaunchSpan(job_name)

    def store(tx: RepositoryTransaction) -> str | None:
        first = executions.update().where(is_this, executions.c.trace_context.is_(None))
        tx.connection.execute(first.values(trace_context=span.context))
        winner: str | None = tx.connection.scalar(query)
        return winner

    if (context := repository.transact(store)) == span.context:
        span.end(execution_id)
    return context


def _tracer() -> Tracer:
    from opentelemetry import trace

    return trace.get_tracer("batch_celery")


# The stored form is always W3C's, so that it does not depend on the propagators that each process has chosen.


def _dump(span: Span) -> str | None:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))
    return json.dumps(headers) if headers else None


def _load(stored: str | None) -> Context | None:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(json.loads(stored)) if stored else None
