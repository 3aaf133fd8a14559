"""Writes skipped records to a file that can be mended and loaded. The API and the command share it."""
