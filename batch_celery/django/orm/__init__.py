"""Django's ORM in the step's transaction.

Django keeps one *wrapper* for each alias and thread, as `connections[alias]`. While a step runs, its thread's wrappers
get a subclass that sends their SQL on the step's own driver connection. So that SQL commits with the checkpoint, its
waits are bounded, and a takeover can evict it. Django's own connections stay as they are.

- `participant` changes the wrappers' classes, and changes them back.
- `probe` finds out whether an alias is the step's database, and `sessions` what Django would have set up there.
- `joined` and `cursor` serve an alias that is the step's database. `outside` serves all others.
- `threads` refuses writes from the threads that a step starts.
- `patches` keeps the process-wide hooks in place only while a step runs.
"""
