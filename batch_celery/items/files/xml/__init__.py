"""Reads XML files, with the standard library's Expat."""
