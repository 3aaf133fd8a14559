"""Launching, queueing, claiming, advancing, recovering, stopping and purging.

Every function here leaves the database in a state that any other process can go on from.
"""
