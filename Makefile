PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo gpu-bundle test test-services lint

demo: .venv/host.installed
	$(BIN)/python skills/demo.py

# Two workers, since each starts its own hosts and models. They get a core each.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Needs docker-registry, oras, cosign, PostgreSQL with pgvector, llama-server, ollama, chromium,
# openapi-python-client, node, ip and unshare on PATH, and oidc-provider on NODE_PATH. .ci/run shows
# where they come from. The first run compiles llama.cpp, for some minutes.
test-services: .venv/dev.installed .venv/gguf.installed
	$(BIN)/pytest -m services

# GPU_PYTHON is the version of Python on the machine that will run it.
gpu-bundle: .venv/dev.installed
	$(BIN)/python -m benchmarks.gpu_bundle --python $(GPU_PYTHON)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without the library for images and sound, which takes long to compile and is not used.
.venv/gguf.installed: export CMAKE_ARGS += -DLLAVA_BUILD=OFF

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing pharia-local[$*] into .venv"
	$(INSTALL) pip
	$(INSTALL) --build-constraint constraints.txt --editable '.[$*]'
	touch $@
