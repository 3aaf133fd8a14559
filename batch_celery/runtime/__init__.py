"""Runs one claimed unit."""
