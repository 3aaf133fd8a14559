"""Readers that wrap another one, to keep the items of a key together."""
