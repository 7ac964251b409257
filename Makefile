PYTHON ?= python3
# The Kubernetes release that the sandbox and the tests run: 1.31, 1.32, 1.33 or 1.34.
KUBERNETES ?= 1.34
# `make image` uses the first of these that works. A docker client with no engine does not.
BUILDERS ?= docker podman buildah
IMAGE ?= gpudeck:$(shell sed -n 's/^appVersion: //p' charts/gpudeck/Chart.yaml)

BIN := .venv/bin
INSTALLED := .venv/.installed
export GPUDECK_KUBERNETES_VERSION := $(KUBERNETES)

.PHONY: demo install image test test-cluster test-fast test-gpu faults fuzz check format generate lock

demo: $(INSTALLED)
	$(BIN)/gpudeck demo

install: $(INSTALLED)

image:
	@for builder in $(BUILDERS); do \
		$$builder info >/dev/null 2>&1 && exec $$builder build --tag $(IMAGE) $(IMAGE_ARGS) .; \
	done; \
	echo "make image needs a working one of: $(BUILDERS)" >&2; exit 1

# `test` and `test-cluster` together run every test once, since each selects what the other omits.
QUICK_TESTS := not cluster or tour

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "$(QUICK_TESTS)" $(PYTEST_ARGS)

test-cluster: $(INSTALLED)
	$(BIN)/pytest -m "not ($(QUICK_TESTS))" $(PYTEST_ARGS)

test-fast: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --dist worksteal -m "not cluster" $(PYTEST_ARGS)

# On a machine with a card. It installs nothing: it needs a C compiler, pytest and nvidia-ml-py,
# and tries whichever of PyTorch, JAX and CuPy are there.
# The tests stop themselves after GPU_SECONDS. If pytest itself hangs, `timeout` interrupts it.
GPU_SECONDS ?= 420
test-gpu:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} GPUDECK_GPU_TEST_SECONDS=$(GPU_SECONDS) \
		timeout --foreground --signal=INT --kill-after=10 $$(($(GPU_SECONDS) + 40)) \
		$(PYTHON) -m pytest -c /dev/null --rootdir . --verbose -ra tests/gpu $(PYTEST_ARGS)

faults: $(INSTALLED)
	$(BIN)/python -m benchmarks.faults $(FAULTS_ARGS)

# The parsers' property tests, with fresh seeds and many more examples.
fuzz: $(INSTALLED)
	$(BIN)/pytest tests/unit/test_parsers.py tests/unit/test_any_object.py \
		tests/limiter/test_parser.py --hypothesis-profile=fuzz --timeout=0 $(PYTEST_ARGS)

check: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The kubelet's gRPC stubs, the docs' table of keys and parts of the chart. Tests fail if they are stale.
generate: $(INSTALLED)
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src --grpc_python_out=src \
		src/gpudeck/agent/kubelet/api/*.proto
	$(BIN)/python -m generators

# Needs uv.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header \
		--no-annotate --output-file requirements.lock pyproject.toml

$(INSTALLED): pyproject.toml requirements.lock $(wildcard src/gpudeck/limiter/c/*)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gpudeck needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock \
		--editable '.[sandbox,dev]'
	touch $@
