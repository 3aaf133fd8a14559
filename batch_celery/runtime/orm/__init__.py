"""How a chunk step saves mapped objects that were loaded outside `ctx.session`.

Such objects are processed while detached, so that no transaction is open and nothing is saved unless a writer asks.
For the write they are attached to `ctx.session`, whose flush sends exactly what was changed. Before each flush the
changed rows are locked and compared with what was read. If they differ, the chunk is read again; see
`chunk.repeats`.

The ORM is slow to import, and every step uses `participant` and `loaded`. So those two, and the modules that they
import, must not import `sqlalchemy.orm` at the top.
"""
