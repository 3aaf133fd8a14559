"""Every use of Celery, Kombu, Billiard and amqp that their documentation does not promise.

Code outside this package keeps to the documented API, so a new Celery version should need changes only here.
tests/dispatch/test_contract.py checks the behaviour that this package relies on, and test_boundary.py beside it checks
that other packages do not go around it.
"""
