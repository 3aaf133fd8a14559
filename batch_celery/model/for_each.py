"""A chunk step that calls a function for each item."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Unpack

from batch_celery.errors import DefinitionError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Reader, Writer
from batch_celery.model.partitions import Partitioned
from batch_celery.model.policies import Retry, Skip, check_count
from batch_celery.model.rates import Rate
from batch_celery.model.steps import Chunk, Step, StepOptions, Throttle


class NoWriter(Writer[Any]):
    """The writer of a `ForEach` that was given none."""

    sql_only = True

    def write(self, items: Sequence[Any]) -> None:
        pass


_NO_WRITER = NoWriter()


@dataclass(frozen=True, repr=False, init=False, kw_only=True)
class ForEach(Chunk):
    """Calls `fn(item, ctx)` for each item, `concurrency` at a time. `ctx.idempotency_key` names the item.

    `key(item)` says what makes an item the same one. The `writer` gets the results, in the order of the items.
    """

    fn: Callable[[Any, StepContext], object]
    key: Callable[[Any], object] | None
    concurrency: int
    rate: Rate | None

    def __init__(
        self,
        name: str,
        reader: Reader[Any] | Callable[[StepContext], Reader[Any] | Iterable[Any]],
        fn: Callable[[Any, StepContext], object],
        *,
        key: Callable[[Any], object] | None = None,
        concurrency: int = 1,
        rate: Rate | None = None,
        writer: Writer[Any] | Callable[[Any, StepContext], object] | None = None,
        retry: Retry | None = None,
        skip: Skip | None = None,
        resume: Literal["count", "start"] | None = None,
        size: int | None = None,
        throttle: Throttle | None = None,
        total: Late[int | None] = None,
        **options: Unpack[StepOptions],
    ) -> None:
        if unknown := {"processor", "all_or_nothing"}.intersection(options):
            raise DefinitionError(f"ForEach {name!r} takes no {min(unknown)}=. Its function gets one item a call.")
        self.__dict__.update(fn=fn, key=key, concurrency=concurrency, rate=rate)
        writer = _NO_WRITER if writer is None else writer
        super().__init__(
            name, reader, writer, None, size, skip, retry, resume, throttle=throttle, total=total, **options
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.fn) or inspect.isasyncgenfunction(self.fn) or inspect.isgeneratorfunction(self.fn):
            raise DefinitionError(
                f"The function of step {self.name!r} must be a plain or an async function with no yield, but is "
                f"{self.fn!r}."
            )
        self._check_signature("function", self.fn, "item", "ctx")
        if self.key is not None:
            self._check_action("key", self.key, "item")
        check_count(self.concurrency or 0, f"The concurrency of step {self.name!r}")
        if not isinstance(self.rate, Rate | None):
            raise DefinitionError(
                f"The rate of step {self.name!r} must be like Rate('payments', 20, per=1), but is {self.rate!r}."
            )

    @property
    def is_built_in(self) -> bool:
        return False

    @property
    def changes_items(self) -> bool:
        return True

    @property
    def has_writer(self) -> bool:
        return not isinstance(self.writer, NoWriter)


def rates_of(jobs: Mapping[str, Mapping[str, Step]]) -> Iterator[tuple[Rate, str]]:
    """Each rate, with the place where it is used. `jobs` has the steps of each job, by name."""
    for job, steps in jobs.items():
        for step in steps.values():
            inner = step.step if isinstance(step, Partitioned) else step
            if isinstance(inner, ForEach) and inner.rate is not None:
                yield inner.rate, f"step {step.name!r} of job {job!r}"
