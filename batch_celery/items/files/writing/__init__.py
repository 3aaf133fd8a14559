"""Writes files that survive crashes, takeovers and other runs with the same path."""
