"""Read-only views of the repository, for `ctx`, the API, the commands and Flower."""
