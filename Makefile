# Each target creates or updates the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 3 --dist loadgroup
# Only the modules that are imported get compiled, which saves minutes on the large libraries.
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-gpu gpu-kit test-versions lint bench bench-gpu soak

demo: $(VENV)/base.stamp
	$(BIN)/gputrace demo

test: $(VENV)/test.stamp
	$(PYTEST) -m "not full and not gpu"

test-all: $(VENV)/full.stamp test
	$(BIN)/pytest -q -m alone -rs
	$(PYTEST) -m "full and not gpu and not alone" -rs

# Install the CuPy and PyTorch builds that suit your driver first.
test-gpu: $(VENV)/test.stamp
	$(BIN)/pytest -q -m gpu -rs

# A folder to copy to a GPU machine, where `run OUTPUT_DIR` checks device timing with no network.
gpu-kit: $(VENV)/base.stamp
	$(BIN)/python gpu_kit/build.py

# Name the interpreters if they are not on PATH: make test-versions PYTHONS="/opt/3.12/bin/python"
PYTHONS ?= python3.11 python3.12 python3.13 python3.14
test-versions:
	for python in $(PYTHONS); do \
		$(MAKE) test PYTHON=$$python VENV=.venv-$$($$python -c 'import sys; print(sys.version_info[1])') || exit; \
	done
	PIP_CONSTRAINT=requirements/oldest.txt $(MAKE) test PYTHON=$(firstword $(PYTHONS)) VENV=.venv-oldest

lint: $(VENV)/lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CC) -O2 -Wall -Wextra -Werror -shared -fPIC -DSOURCES_CHECKSUM=0 -o $(VENV)/lint.so gputrace/native/*.c \
		-I "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"

bench: $(VENV)/bench.stamp
	$(BIN)/python benchmarks/all.py $(ONLY)

bench-gpu: $(VENV)/base.stamp
	$(BIN)/python benchmarks/gpu.py

soak: $(VENV)/base.stamp
	$(BIN)/python benchmarks/soak.py

$(VENV)/base.stamp: pyproject.toml setup.py $(wildcard gputrace/native/*.[ch])
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) -e .
	touch $@

# The package is named again, so that pip resolves everything together.
$(VENV)/%.stamp: requirements/%.txt $(VENV)/base.stamp
	$(PIP) -e . -r $<
	touch $@

$(VENV)/full.stamp: requirements/test.txt
