"""Dependencies between jobs. docs/pipelines.md describes them.

The public classes are in this folder. Below them, each part imports only the parts that are listed after it:

- `coordinator` runs evaluations. Each reads a pipeline's notices, applies the rules and launches what is ready.
- `store` has all the SQL and the stored formats.
- `rules` decides, in memory, what each member does next.
- `definition` has what users write, and compiles it into a plan.

Names load on first use. Every `Batch` imports `extension` from here, even in an app that has no pipeline.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from batch_celery.pipelines.public import *  # noqa: F403
else:

    def __getattr__(name):
        # `from batch_celery.pipelines import store` asks here before it looks for a module.
        if name == "__all__" or not (name.startswith("_") or find_spec(f"{__name__}.{name}")):
            public = import_module(f"{__name__}.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
