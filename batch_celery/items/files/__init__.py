"""Readers, writers and partitioners of text files."""
