# Every target but gpu-check sets up what it needs: gpu-rehearsal in .venv-cuda, the rest in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CUDA_VENV := .venv-cuda
# The rehearsal's release. Its default wheel must be built for CUDA 13.
TORCH ?= 2.11.0
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
NATIVE := setup.py $(wildcard kernels/mmcore_kernels/cpu/src/* core/mmcore/plugin/*.cpp)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Most tests wait on one process at a time, so two run side by side. WORKERS=0 shows their output.
WORKERS ?= 2
PYTEST := $(if $(filter 0,$(WORKERS)),,OMP_NUM_THREADS=1 )$(BIN)/pytest -n $(WORKERS) --dist loadfile

.PHONY: serve test test-all lint format bench gpu-check gpu-rehearsal clean

# make serve MODEL=HuggingFaceTB/SmolVLM-256M-Instruct ARGS="--port 8001"
serve: $(VENV)/.product
	$(BIN)/mmcore serve $(MODEL) $(if $(PORT),--port $(PORT)) $(ARGS)

test: $(VENV)/.tools
	$(PYTEST) $(ARGS)

test-all: $(VENV)/.tools
	$(PYTEST) -m "" $(ARGS)
	$(MAKE) gpu-rehearsal ARGS=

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

# Installs nothing; ARGS=--dry-run tries it on the CPU. See docs/gpu-check.md.
gpu-check:
	$(PYTHON) tests/worker/gpu/check.py $(ARGS)

# Needs no GPU. ARGS="pixtral t4" picks scenarios. See docs/gpu-rehearsal.md.
gpu-rehearsal: $(CUDA_VENV)/.torch-$(TORCH)
	$(CUDA_VENV)/bin/python tests/rehearsal/rehearse.py $(ARGS)

clean:
	rm -rf $(VENV) $(CUDA_VENV)
	rm -rf build dist plugins/*/build kernels/mmcore_kernels/cpu/*.so core/mmcore/plugin/*.so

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

$(CUDA_VENV)/.torch-$(TORCH): tests/rehearsal/requirements.txt
	@echo "Installing a CUDA build of torch into $(CUDA_VENV), which takes 5 GB."
	$(PYTHON) -m venv --clear $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile 'torch===$(TORCH)' -r $<
	touch $@
