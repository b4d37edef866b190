PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
DEVICE ?= cuda
BIN := $(VENV)/bin

.PHONY: demo test lint pytest pytest-sim gpu test-slow sweep bench docs

demo: $(VENV)/.examples
	$(BIN)/python examples/distill.py

test: $(VENV)/.test
	$(MAKE) --jobs 2 pytest lint pytest-sim

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: $(VENV)/.test
	$(BIN)/pytest -q -n 2

pytest-sim: $(VENV)/.test
	FLATPARAM_DEVICE=sim $(BIN)/pytest -q tests/device

# It installs nothing, because a machine with a GPU has its own torch, and often no network.
gpu:
	FLATPARAM_DEVICE=$(DEVICE) $(PYTHON) -m pytest -q --slow tests/device tests/parallel/test_data_parallel.py
	FLATPARAM_DEVICE=$(DEVICE) $(PYTHON) -m benchmarks.gpu

test-slow: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --slow
	FLATPARAM_DEVICE=sim $(BIN)/pytest -q -n 2 --slow tests/device
	$(BIN)/pytest -q -n 2 --device-thread -k "not compile and not memory" tests/call tests/ops tests/flat tests/optim tests/unroll tests/recompute tests/backward

# timm needs torchvision, which needs the torch that it was built with.
# That is a CUDA build, which the second command needs.
sweep: $(VENV)-sweep/.sweep
	$(VENV)-sweep/bin/pytest -q -n 2 tests/sweep.py
	FLATPARAM_DEVICE=sim $(VENV)-sweep/bin/pytest -q -n 2 --slow tests/device/test_inductor.py

$(VENV)-sweep/.sweep: pyproject.toml
	test -x $(VENV)-sweep/bin/python || $(PYTHON) -m venv $(VENV)-sweep
	$(VENV)-sweep/bin/pip install --quiet --editable ".[sweep]"
	touch $@

# Of bergson's many dependencies, the bench extra has the few that its trainer imports.
bench: $(VENV)/.bench
	$(BIN)/pip install --quiet --no-deps bergson==2.5.1
	$(BIN)/python -m benchmarks

docs: $(VENV)/.docs
	$(BIN)/python docs/build_reference.py site

# One stamp per extra in pyproject.toml.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
