"""What the drivers have in common. Each driver itself is in the package of its database, such as `db.postgresql`.

A driver here is a subclass of the DBAPI's connection. It puts a limit on every wait, and keeps a step's session
settings away from other work. It sits below SQLAlchemy, so it also covers COPY, COMMIT and raw cursors.
"""
