# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
CONFIG ?= gin_configs/cartpole_awr.gin
ARGS ?=

# Containers often set this, and then each process that a test starts compiles JAX and Ray anew.
unexport PYTHONDONTWRITEBYTECODE

BIN = $(VENV)/bin
ifdef UV  # The path of uv, which is far quicker. It would reuse a build that has no extension.
CREATE = $(UV) venv --quiet --seed --python $(PYTHON)
INSTALL = $(UV) pip install --python $(BIN)/python --reinstall-package rltask
else
CREATE = $(PYTHON) -m venv
INSTALL = $(BIN)/python -m pip install --no-compile  # Little of what is installed is imported.
endif
BUILD_INPUTS = setup.cfg setup.py pyproject.toml $(wildcard rltask/kernel/native/*)

.PHONY: train test lint test-sanitized test-packaging test-gymnax test-envpool test-trax \
	test-s3 test-ray test-orbax cross test-arm test-windows test-free-threaded \
	drill fuzz bench bench-ray bench-trax bench-docs clean

train: $(VENV)/.has-plot
	$(BIN)/rltask train $(CONFIG) $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-sanitized: $(VENV)/.has-test
	sh tools/sanitize.sh $(BIN)/python $(ARGS)

test-packaging: $(VENV)/.has-test
	$(BIN)/pytest -m packaging tests/test_packaging.py $(ARGS)

# gymnax pins an older Gymnasium, and EnvPool takes a gigabyte.
test-gymnax test-envpool: test-%:
	$(MAKE) VENV=.venv-$* .venv-$*/.has-$@
	JAX_DISABLE_MOST_OPTIMIZATIONS=0 .venv-$*/bin/pytest -m $* \
		$(wildcard tests/test_$*.py tests/envs/test_$*.py) $(ARGS)

# Trax takes 2 GB, and needs Python 3.11. CI passes ARGS="-m 'not long'".
test-trax:
	$(MAKE) VENV=.venv-trax .venv-trax/.has-test-trax
	sh tools/offline.sh .venv-trax/bin/pytest --numprocesses auto --maxprocesses 4 \
		--dist worksteal tests/real_trax $(ARGS)

# S3 clients and Ray look for a cloud around them, so they run where only loopback can be reached.
test-s3: $(VENV)/.has-test-s3
	sh tools/seaweedfs.sh $(CURDIR)/.venv-seaweedfs
	PATH="$$PATH:$(CURDIR)/.venv-seaweedfs/bin" sh tools/offline.sh $(BIN)/pytest tests/real_s3 $(ARGS)

test-ray: $(VENV)/.has-test-ray
	sh tools/offline.sh $(BIN)/pytest tests/real_ray $(ARGS)

# Orbax brings cloud clients, and a protobuf that other suites need not have.
test-orbax:
	$(MAKE) VENV=.venv-orbax .venv-orbax/.has-test-orbax
	sh tools/offline.sh .venv-orbax/bin/pytest tests/real_orbax $(ARGS)

# Other machines, from Linux on x86-64, and outside CI. The script says what each needs.
cross test-arm test-windows test-free-threaded:
	$(MAKE) VENV=.venv-cross .venv-cross/.has-cross
	bash tools/machines.sh .venv-cross $@ $(ARGS)

drill: $(VENV)/.has-plot
	$(BIN)/python tools/crash_drill.py $(ARGS)

fuzz: $(VENV)/.has-fuzz
	$(BIN)/python tools/fuzz.py $(ARGS)

# The benchmarks keep their tables in runs/bench, and bench-docs copies those into the docs.
# The peers take 6 GB and pin packages of their own, so they stay out of the main environment.
# BENCH=grid runs one of them. With ARGS=--quick or its other options, nothing is kept.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.has-bench
	.venv-bench/bin/python $(if $(ARGS),tools/bench_$(or $(BENCH),grid).py $(ARGS),tools/bench.py $(BENCH))

bench-ray: $(VENV)/.has-test-ray
	sh tools/offline.sh $(BIN)/python tools/bench.py ray

bench-trax:
	$(MAKE) VENV=.venv-trax .venv-trax/.has-test-trax
	sh tools/offline.sh .venv-trax/bin/python tools/bench.py trax

bench-docs:
	$(PYTHON) tools/bench.py --write

clean:
	rm -rf .venv .venv-* build dist *.egg-info rltask/kernel/*.so

$(BIN)/python:
	$(CREATE) $(VENV)

# An outdated extension goes first: a failed build is silent, and must not leave it in use.
build/.current: $(BUILD_INPUTS)
	rm -f rltask/kernel/_native*.so
	mkdir -p build && touch $@

# The environments share the extension, so only the first of them builds it.
$(VENV)/.has-%: build/.current | $(BIN)/python
	RLTASK_BUILT=$$(find rltask/kernel -name '_native*.so') \
		$(INSTALL) --quiet --editable ".[plot,$*]"
	touch $@
