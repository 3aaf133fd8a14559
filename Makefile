PYTHON ?= python3
BIN := .venv/bin

.PHONY: test demo lint

# More processes than cores, since many tests mostly wait.
test: .venv/dev-installed
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

demo: .venv/base-installed
	$(BIN)/celery -A workers batch run reconcile --new --workers 2

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e .
	@touch $@

.venv/dev-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[dev]'
	@touch $@ .venv/base-installed
