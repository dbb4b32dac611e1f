# Every target sets up what it needs. KUBERNETES_VERSION, KUBELET, NODE, CARDS, CLAIMS, IP_FAMILY
# and KEEP_LOGS change the local cluster: see docs/development/local-cluster.md.
PYTHON ?= python3
BIN := .venv/bin

# Make would expand the $ in these. CMD goes through the environment, so no shell reads it twice.
unexport CMD NAME ARGS MAKEFLAGS
MAKEOVERRIDES :=
export GPUSLICE_SHELL_COMMAND := $(value CMD)

# Containers often set this. With it, each of the tests' many Pythons would take seconds to compile its imports.
unexport PYTHONDONTWRITEBYTECODE

# NODE counts only on the command line: npm exports one, the path of its node program.
ifneq ($(origin NODE),command line)
unexport NODE
endif

# At most two processes hold a real kubelet, and each holds one cluster at a time: see tests/lanes.py.
PYTEST := $(BIN)/pytest --dist=loadgroup

.PHONY: help bench demo test test-long test-all test-image test-vm lint manifests shell

help:
	@echo "make demo              run the examples on a local cluster and show who got what"
	@echo "make test [ARGS=...]   run the quick tests, or any that ARGS name; ARGS go to pytest"
	@echo "make test-long         run the other tests; ARGS go to pytest"
	@echo "make test-all          run both together, which is quicker than one after the other"
	@echo "make test-image        build the image and run the chart from it"
	@echo "make test-vm           run a node with cgroup v2 and systemd in a qemu guest"
	@echo "make lint              check style, types and layers"
	@echo "make manifests         render deploy/manifests from the chart"
	@echo "make bench [NAME=...]  run one benchmark, or all; ARGS go to it"
	@echo "make shell [CMD=...]   run CMD, or a shell, against a local cluster"
	@echo
	@echo "NODE=operator|cdi|hardened|gke|legacy makes the local cluster imitate that kind of GPU node"
	@echo "CLAIMS=true makes it serve ResourceClaims"

demo: .venv/.has-cluster
	@exec $(BIN)/python -m deploy.local demo

shell: .venv/.has-cluster
	@exec $(BIN)/python -m deploy.local shell -- "$$GPUSLICE_SHELL_COMMAND"

test: .venv/.has-dev
	@exec $(PYTEST) --numprocesses=2 --quick $(value ARGS)

test-long: .venv/.has-dev
	@exec $(PYTEST) --numprocesses=2 -m long $(value ARGS)

# The third process runs the tests that need no kubelet, while the other two wait for theirs.
test-all: .venv/.has-dev
	@exec $(PYTEST) --numprocesses=3 $(value ARGS)

test-image: .venv/.has-dev
	@exec $(BIN)/python -m deploy.image $(value ARGS)

test-vm: .venv/.has-dev
	@exec $(BIN)/python -m deploy.vm $(value ARGS)

# NAME counts only on the command line: some systems export one.
bench: .venv/.has-cluster
	@exec $(BIN)/python -m bench $(if $(filter command line,$(origin NAME)),$(value NAME)) $(value ARGS)

manifests: .venv/.has-cluster
	@exec $(BIN)/python -m deploy.manifests

lint: .venv/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(PYTHON) is not Python 3.11 or newer: name one, as in PYTHON=python3.11" >&2; exit 1; }
	@$(PYTHON) -m venv .venv >&2

# The demo does not wait for the development tools.
.venv/.has-cluster: setup.cfg | $(BIN)/pip
	@echo "installing gpuslice into .venv" >&2
	@$(BIN)/pip install --quiet --no-compile --editable '.[cluster]' >&2
	@touch $@

.venv/.has-dev: setup.cfg | $(BIN)/pip
	@echo "installing gpuslice and the development tools into .venv" >&2
	@$(BIN)/pip install --quiet --no-compile --editable '.[cluster,dev]' >&2
	@touch $@ .venv/.has-cluster
