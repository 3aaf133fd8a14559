"""`reconcile` compares a day's ledger with the bank's statement. It makes up both, so it runs anywhere."""

from workers.reconcile.job import reconcile

__all__ = ["reconcile"]
