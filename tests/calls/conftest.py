from tests.steps.conftest import stored  # noqa: F401
