"""What must be true in the end of the jobs that charge, and of the one that is limited."""

from itertools import accumulate

from tests.support.cluster_jobs import AT_ONCE, RATE
from tests.support.payments import is_declined, most_in_a_window


def check_charges(service, run, rows, written, *, is_complete):
    charged, due = service.charged(run), [number for number in range(rows) if not is_declined(number)]
    if twice := len(charged) - len(set(charged)):
        yield f"Run {run} has charged {twice} items twice."
    if is_complete and not charged == written == due:
        yield f"Run {run} was to charge {len(due)} items. It charged {len(charged)} and wrote {len(written)}."


def check_service(service):
    if service.shared_keys:
        yield f"These items got the key of another: {service.shared_keys}."
    # By the time of sending, since a worker may be frozen while its request is on the way.
    if (most := most_in_a_window(service.sent, RATE.per)) > RATE.calls:
        yield f"{most} requests were sent within a second, under {RATE}."


def check_limits(executions):
    began = [each for each in executions if each.started_at and each.ended_at]
    if (most := _most_at_once(began)) > AT_ONCE:
        yield f"{most} executions of the limited job ran at once."
    for customer in {each.params["customer"] for each in began}:
        if _most_at_once([each for each in began if each.params["customer"] == customer]) > 1:
            yield f"Two executions ran at once for customer {customer}."


def _most_at_once(executions):
    changes = sorted([(each.started_at, 1) for each in executions] + [(each.ended_at, -1) for each in executions])
    return max(accumulate(change for _, change in changes), default=0)
