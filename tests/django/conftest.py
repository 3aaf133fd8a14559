"""Django's settings belong to a whole process, so no test in this folder configures Django in the suite's own.

The tests in `cases` do. The suite runs them in a child process for each database; see test_cases.py. To run some by
themselves, name them: `pytest tests/django/cases/test_launch.py -k sqlite`.
"""

collect_ignore = ["cases", "project"]
