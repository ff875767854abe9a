BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup quickstart test test-quick lint docs lock

setup: $(READY)

$(READY): requirements.lock pyproject.toml setup.py tools/setup.sh
	bash tools/setup.sh
	touch $@

quickstart: setup
	$(BIN)/alive train quickstart

test: lint
	$(BIN)/pytest

test-quick: lint
	$(BIN)/pytest -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python tools/config_reference.py > docs/configuration.md

lock: setup
	$(BIN)/uv pip compile pyproject.toml --extra dev --python-version 3.12 --no-header --no-annotate -q -o requirements.lock
