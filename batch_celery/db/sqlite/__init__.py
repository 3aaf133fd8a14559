"""The long parts of the dialect of SQLite, and its driver."""
