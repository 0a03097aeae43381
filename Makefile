PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test clocked-tests other-tests test-unit test-integration test-gpu test-packages test-engines test-installs sanitize cluster-tools e2e e2e-oldest release test-release crds docs lint format

# Every target does its own set-up, so a fresh clone needs only Python and make.
setup: .venv/installed
	@$(BIN)/python native/build.py
	@# The tests start Python thousands of times, and it may have been told to keep no bytecode itself.
	@$(BIN)/python -m compileall -q src bench tests

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --group dev
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable .
	@touch $@

demo: setup
	@$(BIN)/aliquot demo

PYTEST := $(BIN)/pytest -n 2 --dist worksteal --ignore tests/integration/packages

# These watch tenants by the clock, and mostly wait. The others run beside them, on the processor time that is left.
CLOCKED := $(addprefix tests/integration/,conformance monitor sim \
  $(patsubst %,limiter/test_%.py,as_bare cap competing demo graphs groups leaving swap swap_pools))

test: setup
ifdef ARGS
	$(PYTEST) tests/unit tests/integration $(ARGS)
else
	@$(MAKE) --no-print-directory --jobs 2 --output-sync --keep-going clocked-tests other-tests
endif

clocked-tests:
	$(PYTEST) $(CLOCKED)

other-tests:
	nice $(PYTEST) -n 3 tests/unit tests/integration $(CLOCKED:%=--ignore %)

test-unit: setup
	$(PYTEST) tests/unit $(ARGS)

test-integration: setup
	$(PYTEST) tests/integration $(ARGS)

# The tests of the limiter's C and of the simulated driver again, under each sanitizer. Needs the system's C compiler.
sanitize: setup
	ALIQUOT_TEST_SANITIZER=address $(BIN)/pytest tests/integration/limiter/test_native.py tests/integration/limiter/test_images.py \
	  tests/integration/conformance
	ALIQUOT_TEST_SANITIZER=thread $(BIN)/pytest tests/integration/limiter/test_native.py

# Needs root and the package tools that .ci/run installs. It changes only throwaway trees.
test-packages: setup
	$(BIN)/pytest tests/integration/packages $(ARGS)

# Needs root. Downloads Docker, Compose and Podman, and runs them in namespaces of their own.
test-engines: setup
	dev/engines $(ARGS)

test-installs: setup
	.ci/try-installs

cluster-tools: setup
	dev/cluster install
	dev/cluster prometheus

# Needs root. Uses the cluster that is up, or starts one and stops it afterwards.
e2e: setup
	dev/cluster test -n 4 --dist loadgroup $(ARGS)

# The same on the oldest Kubernetes that the chart claims, less the tests of DRA. No cluster may be up.
e2e-oldest: setup
	K8S_VERSION=1.31.4 dev/cluster test -n 4 --dist loadgroup $(ARGS)

# Needs root and an NVIDIA GPU, which becomes the one node of a development cluster.
test-gpu: setup
	GPUS=host dev/cluster test tests/gpu $(ARGS)

# Builds every part of a release, and pushes it to REGISTRY.
release: .venv/installed
	@$(BIN)/python -m deploy.release "$$REGISTRY" $(ARGS)

# Needs root, and what docs/contributing/releasing.md lists.
test-release: setup
	$(BIN)/pytest tests/release $(ARGS)

crds: .venv/installed
	$(BIN)/python deploy/generate_crds.py

docs: .venv/installed
	$(BIN)/python dev/generate_commands.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: .venv/installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
