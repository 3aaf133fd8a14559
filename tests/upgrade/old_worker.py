"""The app of the recorder's worker. It imports only under version 0.1.0, to which it adds two kinds of trap."""

from batch_celery.runtime import run, runner, transaction
from tests.support.traps import pass_by
from tests.upgrade.jobs import app

__all__ = ["app"]

# The job, and the number of the commit after which its repository hears nothing more.
LAST_COMMITS = {"ahead": 3, "concluded": 1}

run_claimed, transact, commit = runner._run, run.Run._transact, transaction.StepTransaction.commit


class Cut(BaseException):
    """Rolls the repository's transaction back as a kill would. On SQLite a trap inside it would hold up every job."""


def hold_after_claim(host, unit, stop_asked):
    pass_by(".", f"{unit.job_name} claimed")
    return run_claimed(host, unit, stop_asked)


def hold_between_commits(self, store, work, conclusion=None):
    if work is None or LAST_COMMITS.get(self.unit.job_name) != self.checkpoint.sequence:
        return transact(self, store, work, conclusion)

    def commit_and_cut():
        commit(self.transaction)
        raise Cut

    self.transaction.commit = commit_and_cut
    try:
        return transact(self, store, work, conclusion)
    except Cut:
        pass_by(".", f"{self.unit.job_name} between commits")
        raise


runner._run, run.Run._transact = hold_after_claim, hold_between_commits
