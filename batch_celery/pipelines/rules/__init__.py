"""The rules that decide what each member does next. They change a `RunState` in memory, and run no SQL.

Start with `records` (the data), `inputs` (what can happen to a run) and `lifecycle` (what follows from it).
"""
