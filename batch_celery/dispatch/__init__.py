"""Everything that touches Celery and Kombu: how a unit reaches a process, and how that process stays known."""
