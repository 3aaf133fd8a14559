"""Runs tests on other versions of Python and of the libraries. `make compat` starts it."""
