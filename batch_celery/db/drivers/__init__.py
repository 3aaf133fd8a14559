"""The drivers' connections, extended so that every wait has a bound and a step's session stays its own.

This is below SQLAlchemy, so it also covers COPY, COMMIT and code that uses the driver's cursors directly.
"""
