"""The parts of `QuerySetReader`."""
