PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PEERS := .venv-peers
KIT := tests/gpu/kit
KIT_VENV := .venv-kit

.PHONY: setup schedulers demo test test-all soak lint peers bench gpu-check gpu-kit gpu-rehearsal clean

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Regrow needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@touch $@

demo: setup
	$(BIN)/regrow demo

test: MARKS = not extended and not soak
test-all: MARKS = not soak
soak: MARKS = soak
test-all soak: schedulers

# The longer tests spend much of their time waiting for timeouts, so more of them run at once.
JOBS = 2
test-all soak: JOBS = 3

# The tests start these themselves. Slurm comes from Debian, and Kubernetes from conda-forge.
schedulers:
	tests/support/slurm/install.sh
	tests/support/kube/install.sh

# The tests start thousands of processes, which may not be allowed to cache bytecode themselves.
test test-all soak: setup
	$(BIN)/python -m compileall -q src cli core flows infra tasks training
	$(BIN)/pytest -n $(JOBS) --dist worksteal -m '$(MARKS)'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers: $(PEERS)/.ready

# torchft needs an older OpenTelemetry than Prefect, and the in-process restart needs few of its package's dependencies.
$(PEERS)/.ready: constraints.txt benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -r benchmarks/peers.txt
	$(PEERS)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps nvidia-resiliency-ext==0.4.1
	@touch $@

bench: setup peers
	$(BIN)/python -m compileall -q src cli core flows infra tasks training
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/protection.py
	$(BIN)/python benchmarks/goodput.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/resize.py
	$(BIN)/python benchmarks/detection.py
	$(BIN)/python benchmarks/large.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/sharing.py
	$(BIN)/python benchmarks/urgent.py

gpu-check: setup
	$(BIN)/python tests/gpu $(ARGS)

$(KIT_VENV)/pyvenv.cfg: $(KIT)/required.txt $(KIT)/rehearsed.txt
	$(KIT)/make_venv.sh $(KIT_VENV)

gpu-kit: $(KIT_VENV)/pyvenv.cfg
	rm -rf dist/gpu-kit
	$(KIT_VENV)/bin/python -P $(KIT)/build.py dist/gpu-kit

# It stands for the machine that the kit goes to, so it gets nothing that the kit has to carry.
$(KIT_VENV)/.ready: $(KIT_VENV)/pyvenv.cfg
	$(KIT_VENV)/bin/python -m pip install -qq --disable-pip-version-check --no-compile -r $(KIT)/required.txt -c $(KIT)/rehearsed.txt
	@touch $@

gpu-rehearsal: ARGS = recipe --row 'NCCL group, FSDP2'
gpu-rehearsal: gpu-kit $(KIT_VENV)/.ready
	$(KIT)/rehearse.sh $(KIT_VENV) dist/gpu-kit $(ARGS)

clean:
	rm -rf $(VENV) $(PEERS) $(KIT_VENV) dist outputs .mypy_cache .ruff_cache .pytest_cache .hypothesis .import_linter_cache
