"""Signals and deadlines. It is an extension: nothing below it knows of them, apart from their names."""
