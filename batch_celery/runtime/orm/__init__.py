"""How a chunk step saves mapped objects that were loaded outside `ctx.session`.

Such objects are processed while detached, so that no transaction is open and nothing is saved unless a writer asks.
For the write they are attached to `ctx.session`, whose flush sends exactly what was changed. Before each flush the
changed rows are locked and compared with what was read. If they differ, the chunk is read again; see `repeats`.

The ORM is slow to import, so `loaded`, which every step uses, and the modules that it needs do without it.
"""
