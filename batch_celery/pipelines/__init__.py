"""Dependencies between jobs. docs/pipelines.md describes them.

The public classes are in this folder. Below them, each part imports only the parts that are listed after it:

- `coordinator` runs evaluations. Each reads a pipeline's notices, applies the rules and launches what is ready.
- `store` has all the SQL and the stored formats.
- `rules` decides, in memory, what each member does next.
- `definition` has what users write, and compiles it into a plan.

Names load on first use. Every `Batch` imports `extension` from here, even in an app that has no pipeline.
"""

from typing import TYPE_CHECKING

from batch_celery import lazy

if TYPE_CHECKING:
    from batch_celery.pipelines.public import *  # noqa: F403
else:
    __getattr__ = lazy.names_of(__name__)
