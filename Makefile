PYTHON_VERSION := $(shell cat .python-version)
PRINT_VERSION := -c 'import sys; print(*sys.version_info[:2], sep=".")' 2>/dev/null
BIN := .venv/bin
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: tune test test-slow test-floors lint docs

# Options go in ARGS: make tune ARGS="-P data=photos/labels.csv -P trials=10"
tune: .venv/installed
	$(BIN)/mlflow run . -e tune --env-manager local $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest

test-slow: .venv/installed-cluster
	$(BIN)/pytest -m slow -n 0

test-floors: .venv/installed-dev
	$(BIN)/pytest -m floors -n 0 tests/integration/test_floors.py

lint: .venv/installed-cluster
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# To run the tutorial too, and paste in its output: make docs ARGS=--run
docs: .venv/installed-dev
	$(BIN)/python -m docs.generate $(ARGS)

# An environment that another Python version created is rebuilt.
ifneq ($(shell $(BIN)/python $(PRINT_VERSION)),$(PYTHON_VERSION))
.PHONY: .venv/pyvenv.cfg
endif

# Use an installed interpreter of the required version, or else let uv download one. PYTHON=PATH is tried first.
.venv/pyvenv.cfg:
	@PATH="$(SYSTEM_PATH)"; \
	for python in $(PYTHON) python$(PYTHON_VERSION) python3; do \
	  [ "$$($$python $(PRINT_VERSION))" = $(PYTHON_VERSION) ] && $$python -m venv --clear .venv && exit; \
	done; \
	echo "Installing Python $(PYTHON_VERSION) with uv."; \
	bootstrap=$$(mktemp -d); trap 'rm -rf "$$bootstrap"' EXIT; PATH="$$PATH:$$bootstrap/bin"; \
	{ { command -v uv || { python3 -m venv "$$bootstrap" && "$$bootstrap/bin/pip" install uv; }; } \
	  && uv venv --clear --seed --no-project --python $(PYTHON_VERSION) .venv; } >/dev/null 2>&1 \
	|| { echo "Install Python $(PYTHON_VERSION) with its venv module (uv could not), then run make again." >&2; exit 1; }

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@ .venv/installed

.venv/installed-cluster: .venv/installed-dev
	$(BIN)/python -m pip install --editable ".[dev,cluster]"
	touch $@
