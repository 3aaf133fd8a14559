"""Readers, writers and partitioners of tables."""
