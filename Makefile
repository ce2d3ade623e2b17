PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-services lint

demo: .venv/host.installed
	$(BIN)/python skills/demo.py

test: lint
	$(BIN)/pytest

# Needs docker-registry, oras, PostgreSQL with pgvector, llama-server and chromium on PATH.
test-services: .venv/dev.installed
	$(BIN)/pytest -m services

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing pharia-local[$*] into .venv"
	$(INSTALL) pip
	$(INSTALL) --editable '.[$*]'
	touch $@
