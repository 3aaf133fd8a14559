"""Alembic revisions. Each has `upgrade(op, parts)`; on SQLite it runs once for each of the two files."""
