PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: quickstart test test-slow lint docs benchmark gpu-compiler

quickstart: .venv/installed
	$(BIN)/python -m tcgl_jax.main --config=quickstart --workdir=runs/quickstart

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv/reference-installed gpu-compiler
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/build_api_reference.py

benchmark: .venv/reference-installed
	$(BIN)/python -m benchmarks

gpu-compiler: .venv/gpu-compiler/installed

# TensorFlow only loads data, so its smaller CPU build is used where one exists.
.venv/installed: setup.py .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-deps "tensorflow-cpu<2.23; platform_machine == 'x86_64' and sys_platform == 'linux'"
	$(BIN)/pip install -e ".[dev]"
	touch $@

# Pinned so that the peer is the one that docs/results.md names.
.venv/reference-installed: .venv/installed
	$(BIN)/pip install torch==2.16.0
	$(BIN)/pip install -e ".[reference]"
	touch $@

# The parts of CUDA that `python -m benchmarks compile` needs, at JAX's version. They are not on sys.path.
.venv/gpu-compiler/installed: .venv/installed
	rm -rf $(@D)
	version=$$($(BIN)/python -c "import jaxlib.version as v; print(v.__version__)") && \
	$(BIN)/pip install --target $(@D) jax-cuda13-plugin==$$version "nvidia-cuda-nvcc>=13,<14"
	touch $@
