PYTHON ?= python3
BIN := .venv/bin

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-apps test-fast compat demo lint soak failover bench

# More processes than cores, since many tests mostly wait.
test: .venv/dev-installed
	$(BIN)/pytest -n 4 --dist worksteal -m "not whole_app" $(ARGS)

# The rest: the Compose stack, the wheel, the example app, Django, a browser and the like. .ci/run runs both.
test-apps: .venv/dev-installed
	$(BIN)/pytest -n 4 --dist worksteal -m whole_app $(ARGS)

# The tests that need no server or worker. tests/support/selection.py tells them by what they use.
test-fast: .venv/dev-installed
	$(BIN)/pytest -n logical --dist worksteal -m "not slow" $(ARGS)

# The oldest and the newest versions of Python and the libraries, and some between: see tests/compat/runs.py.
# It needs python3.11 to python3.14 on PATH, or in PYTHON3_11 and so on. ARGS="oldest -- -x" picks a run and options.
compat: .venv/dev-installed
	$(BIN)/python -m tests.compat $(ARGS)

# Random faults against running jobs: five setups of about eight minutes each, as many at a time as there are cores.
# ARGS="--faults 50 --seed 2 --jobs 1" changes that.
soak: .venv/dev-installed
	$(BIN)/python -m tests.soak $(ARGS)

failover: .venv/dev-installed
	$(BIN)/python -m tests.soak.failover $(ARGS)
	$(BIN)/python -m tests.soak.broken_connections $(ARGS)

# About 45 minutes, on a machine that is doing nothing else. ARGS="loads units" runs only those parts.
bench: .venv/bench-installed
	$(BIN)/python -m benchmarks $(ARGS)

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

.venv/bench-installed: .venv/dev-installed
	$(BIN)/pip install --quiet --disable-pip-version-check -e '.[bench]'
	@touch $@
