"""Lets a pool process go on to the next unit by itself."""
