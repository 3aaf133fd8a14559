"""Decides whether a restart may go on after a file or its reader's options have changed, and from where."""
