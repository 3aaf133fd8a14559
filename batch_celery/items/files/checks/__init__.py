"""Checks that a file's data rows are all read, and that nothing else is read as data."""
