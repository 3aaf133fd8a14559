"""`Batch(app, sessions=...)`: the app's own SQLAlchemy sessions in the step's transaction.

A session chooses an engine for each statement, in `get_bind`. In a step's thread, an engine on the step's database is
replaced by a `View` of the step's connection.
"""
