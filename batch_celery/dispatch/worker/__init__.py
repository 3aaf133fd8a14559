"""What a worker's main process does for batch jobs."""
