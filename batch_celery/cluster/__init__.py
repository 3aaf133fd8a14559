"""Which nodes are alive. Nothing here knows about jobs."""
