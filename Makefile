BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup quickstart test test-quick test-gpu lint docs lock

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

# Inside the container image: make test-gpu BIN=/usr/local/bin READY=
test-gpu: $(READY)
	$(BIN)/pytest -m parity tests/actor

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: setup
	$(BIN)/python tools/config_reference.py > docs/configuration.md

lock: setup
	$(BIN)/uv pip compile pyproject.toml --extra dev --python-version 3.12 --no-header --no-annotate -q -o requirements.lock
	echo nemo-run==0.11.1 leptonai==0.27.3 | tr ' ' '\n' | \
		$(BIN)/uv pip compile - --python-version 3.12 --no-header --no-annotate -q -o megatron_alive/launch/launcher.lock
