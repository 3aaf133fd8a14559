"""The long parts of the dialect of PostgreSQL, and its drivers."""
