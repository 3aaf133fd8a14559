"""What users hold: the batch, its jobs and their executions."""
