"""All of the pipelines' SQL."""
