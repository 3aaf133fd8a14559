"""Random faults against running jobs, and a check of the guarantees afterwards: `make soak`."""
