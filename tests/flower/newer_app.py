"""The workers' code after a release that Flower has not had."""

from tests.flower.app import app, batch, prepare

__all__ = ["app"]

batch.job("yearly", prepare).schedule("0 12 1 7 *", params=lambda due: {"year": due.year})
