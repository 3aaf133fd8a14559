"""Connections to any database, and the differences between databases. Nothing here knows about jobs."""
