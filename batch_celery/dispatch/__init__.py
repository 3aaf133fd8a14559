"""The link between Celery and the engine: how a unit reaches a process, and how that process joins the cluster."""
