"""Runs one claimed unit.

Start at `execute`. It makes a `claim.ClaimedUnit` and hands it to `steps` or `chunk`, which call the user's code. The
claim commits through one of the `committers`, and ends with one of the `conclusions`.
"""
