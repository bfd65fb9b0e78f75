# Every target but gpu-check sets up what it needs in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
NATIVE := setup.py $(wildcard kernels/mmcore_kernels/cpu/src/* core/mmcore/plugin/*.cpp)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Most tests wait on one process at a time, so two run side by side. WORKERS=0 shows their output.
WORKERS ?= 2
PYTEST := $(if $(filter 0,$(WORKERS)),,OMP_NUM_THREADS=1 )$(BIN)/pytest -n $(WORKERS) --dist loadfile

.PHONY: serve test test-all lint format bench gpu-check clean

# make serve MODEL=HuggingFaceTB/SmolVLM-256M-Instruct ARGS="--port 8001"
serve: $(VENV)/.product
	$(BIN)/mmcore serve $(MODEL) $(if $(PORT),--port $(PORT)) $(ARGS)

test: $(VENV)/.tools
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.tools
	$(PYTEST) -m "" $(ARGS)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy core kernels $(dir $(wildcard plugins/*/*/hooks.py)) benchmarks
	$(BIN)/lint-imports

format: $(VENV)/.tools
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

# make bench ARGS="--peer name='command that serves on port {port}'"; see docs/performance.md
bench: $(VENV)/.openvino
	$(BIN)/python benchmarks/compare.py $(ARGS)

# Installs nothing; ARGS=--dry-run rehearses on the CPU. See docs/gpu.md.
gpu-check:
	$(PYTHON) tests/worker/gpu/check.py $(ARGS)

clean:
	rm -rf $(VENV) build dist plugins/*/build kernels/mmcore_kernels/cpu/*.so core/mmcore/plugin/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt $(NATIVE) $(PLUGINS:%=%/pyproject.toml) | $(BIN)/python
	@echo "Installing mmcore into $(VENV); the first time takes a few minutes."
	$(INSTALL) -e . $(PLUGINS:%=-e %)
	touch $@

$(VENV)/.tools: requirements-dev.txt $(VENV)/.product
	$(INSTALL) -r requirements-dev.txt
	touch $@

# Without its dependencies, which are NumPy and a telemetry client.
$(VENV)/.openvino: $(VENV)/.tools
	$(INSTALL) --no-deps openvino
	touch $@
