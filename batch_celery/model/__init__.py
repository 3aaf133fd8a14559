"""Definitions and rules: no SQL, no Celery."""
