"""Reads CSV: finds the separator and the header, and parses the records."""
