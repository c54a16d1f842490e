PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Python compiles a module when it is first imported, and keeps the result for later processes.
unexport PYTHONDONTWRITEBYTECODE
# glibc's malloc then uses transparent huge pages, which avoids most page faults of an import of
# torch. A page fault is slow on a virtual machine.
test test-tokenizers-1 lint docs: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
# uv installs torch and its CUDA libraries several times faster than pip.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test test-tokenizers-1 lint docs bench

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

# One process more than there are cores, since many tests wait for servers and timeouts.
test: $(VENV)/compiled
	$(BIN)/python -m pytest --dist worksteal \
		--numprocesses $$($(BIN)/python -c 'import os; print(os.process_cpu_count() + 1)')

# transformers holds the environment to tokenizers 0.x, so 1.x goes first on the module path.
test-tokenizers-1: $(VENV)/installed-dev
	$(INSTALL) --no-deps --upgrade --target $(VENV)/tokenizers-1 'tokenizers>=1'
	PYTHONPATH=$(CURDIR)/$(VENV)/tokenizers-1 $(BIN)/python -m pytest tests/text

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/installed-dev
	$(BIN)/python -m tools.bench --chart docs/speed.svg

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable . --requirements pyproject.toml --all-extras --group dev --group docs
	touch $@ $(VENV)/installed

# In a new environment, all test processes would compile the same thousands of modules, and
# the same Numba kernels, at once. A collection error is ignored, since the test run reports it.
$(VENV)/compiled: $(VENV)/installed-dev
	$(BIN)/python -c 'import shardstream.batch.kernel, shardstream.plan.fill_kernel'
	$(BIN)/python -c 'import shardstream.text.word_kernel'
	-$(BIN)/python -m pytest --collect-only -qq >/dev/null
	touch $@
