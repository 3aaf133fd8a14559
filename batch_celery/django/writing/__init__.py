"""The parts of `ModelWriter`."""
