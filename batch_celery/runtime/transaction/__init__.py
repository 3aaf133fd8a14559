"""The transaction that user code shares with the step's checkpoint.

`step_transaction` is what the rest of the runtime uses. It is made of a `connection`, a `guard` against user code that
ends the transaction, and `savepoints` for work that may be skipped or retried. An ORM joins it as a `participant`.
"""
