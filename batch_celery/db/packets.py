"""Keeps statements within the size that the server accepts."""

from batch_celery.db.mysql.packets import fit_inserts as fit_inserts
