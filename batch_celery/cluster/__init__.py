"""Membership: which nodes are alive, and ending the database sessions of those that are not."""
