"""Other ways to run many small tasks. Each has a context manager `start`, which gives `fan` and `sequence`."""
