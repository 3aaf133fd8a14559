"""The parameters that name a job's input files.

A launch makes them absolute. Otherwise `x.csv` and `./x.csv` would be two instances that load one file twice, and a
worker would look for the file in a folder of its own.
"""

from collections.abc import Mapping

from batch_celery.model.flows import JobStep
from batch_celery.model.graph import GraphFlow
from batch_celery.model.item_protocols import Param
from batch_celery.model.partitions import Partitioned
from batch_celery.model.steps import Step


def file_params(steps: Mapping[str, Step], flow: GraphFlow) -> dict[str, bool]:
    """Each such parameter, with whether it is required. One that is read only after a transition is optional."""
    certain, name = set(), flow["start"]
    while name and name not in certain:
        certain.add(name)
        name = flow["nodes"][name].get("next", "")
    found: dict[str, bool] = {}
    for step in steps.values():
        for param, needed in _read_by(step).items():
            found[param] = found.get(param, False) or (needed and step.name in certain)
    return found


def path_params(steps: Mapping[str, Step]) -> set[str]:
    """The parameters that are the path of a reader or a writer. A launch refuses a URL with credentials in those."""
    chunks = [step.step if isinstance(step, Partitioned) else step for step in steps.values()]
    paths = (getattr(getattr(chunk, side, None), "path", None) for chunk in chunks for side in ("reader", "writer"))
    return {path.name for path in paths if isinstance(path, Param)}


def _read_by(step: Step) -> Mapping[str, bool]:
    if isinstance(step, JobStep):
        return step.job.params.files if step.params is None else {}
    if isinstance(step, Partitioned):
        # A partitioner may give its reader's `Param` a value of its own.
        source = step.partitioner or getattr(step.step, "reader", None)
    else:
        source = getattr(step, "reader", step)
    files = getattr(source, "local_files", None)
    return {files.name: True} if isinstance(files, Param) else {}
