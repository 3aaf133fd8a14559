"""Steps whose units an extension runs."""

from abc import ABC, abstractmethod
from typing import ClassVar

import sqlalchemy as sa

from batch_celery.engine.units import Unit
from batch_celery.model.step_keys import step_key
from batch_celery.model.steps import Step


class ExtensionStep(Step, ABC):
    """A step with a `kind` of its own. The runtime claims its units and handles their errors. `run` does the rest."""

    auxiliary_kinds: ClassVar[tuple[str, ...]] = ()
    """The kinds of the auxiliary units that `run` takes as well."""

    @abstractmethod
    def run(self, unit: Unit) -> None:
        """Do the work of a claimed unit. End the claim in the same transaction, with a change that passes the fence."""

    def completed_instances(self, instance_id: int) -> sa.Select[int] | None:
        """A query for other instances that a restart of this step will not run again. Their files are checked."""
        return None

    def unit_keys(self) -> list[str]:
        return [step_key(self.name, kind, None) for kind in (self.kind, *self.auxiliary_kinds)]
