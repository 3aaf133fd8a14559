"""Runs a chunk step: read, process, write and commit, with skips and retries."""
