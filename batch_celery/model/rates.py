"""How often a service may be called."""

from collections.abc import Iterable
from dataclasses import dataclass

from batch_celery.errors import DefinitionError
from batch_celery.model.limits import check_name
from batch_celery.model.policies import check_count
from batch_celery.model.settings import Duration, seconds


@dataclass(frozen=True, init=False)
class Rate:
    """At most `calls` in any `per` seconds, for the whole cluster. All steps that give the same `name` share it."""

    name: str
    calls: int
    per: float

    def __init__(self, name: str, calls: int, per: Duration = 1) -> None:
        check_name(name, "The name of a Rate")
        check_count(calls or 0, f"The number of calls of Rate {name!r}")
        self.__dict__.update(name=name, calls=calls, per=seconds(per, f"The per= of Rate {name!r}"))

    def __repr__(self) -> str:
        return f"Rate({self.name!r}, {self.calls}, per={self.per:g})"


def check_rates(rates: Iterable[tuple[Rate, str]]) -> None:
    """Refuse one name with two different rates. Each rate comes with the place where it is used."""
    known: dict[str, tuple[Rate, str]] = {}
    for rate, place in rates:
        first, first_place = known.setdefault(rate.name, (rate, place))
        if first != rate:
            raise DefinitionError(
                f"There is {first!r} in {first_place}, but {rate!r} in {place}. A name stands for one limit. "
                "Use the same Rate in both places, or give each a name of its own."
            )
