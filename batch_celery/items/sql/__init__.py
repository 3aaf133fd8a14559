"""Readers, writers and partitioners of users' tables.

The public classes are at this level. Their parts are in `reading` and `writing`. What differs between databases is in
`dialects`.
"""
