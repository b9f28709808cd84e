PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --no-compile
CLIENTS_ENV ?= .venv-clients
EMULATOR_ENV ?= .venv-emulator
EMULATE := PATH="$(abspath $(EMULATOR_ENV))/bin:$$PATH" tests/emulator/run
NEURON_TESTS := python -m pytest -q -m neuron --cache-clear tests/runners/neuron tests/emulator

.PHONY: help setup demo test lint test-python test-oldest test-clients test-deploy test-emulator test-xla java

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 15

setup: java .venv/.development ## Make .venv, with inf2serve and the tools to work on it

demo: java .venv/.runtime ## Serve a small model and stream an answer
	@$(BIN)/python examples/demo.py

test: ## Lint, types and all tests
	@$(MAKE) --no-print-directory -j2 lint test-oldest
	@$(MAKE) --no-print-directory test-python

lint: .venv/.development ## Style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-python: setup ## The test suite, on both TorchServe versions
	$(BIN)/pytest -q -n 2 --dist loadfile

test-oldest: ## The wheel on Python 3.10, with every requirement at its lower bound (needs conda)
	.ci/check-image sdk2.25 wheel lowest

test-clients: java $(CLIENTS_ENV)/model/adapter_config.json ## Slow: stock client libraries, against serve and a small real model
	$(CLIENTS_ENV)/bin/pytest -q tests/clients/real --inf2serve=$(abspath $(BIN))/inf2serve \
	  --model=$(abspath $(CLIENTS_ENV))/model $(OPTIONS)

test-deploy: setup ## Slow: every image's environment, every way to install, and docker/ and deploy/ lint
	.ci/lint-deploy
	.ci/check-image sdk2.25 wheel
	.ci/check-image sdk2.28 sdist
	.ci/check-image cpu git

test-emulator: java $(EMULATOR_ENV)/.ready ## Slow: AWS's real libraries, from AWS_SOURCES=FOLDER, on an emulated inf2
	$(EMULATE) tnx $(NEURON_TESTS)
	$(EMULATE) nxdi $(NEURON_TESTS)

test-xla: java $(EMULATOR_ENV)/.xla ## Slow: the same for NxD Inference, lowered by the real torch_xla
	$(EMULATE) xla $(NEURON_TESTS)

java:
	@command -v $${JAVA_HOME:+"$$JAVA_HOME/bin/"}java >/dev/null \
	|| { [ -w /var/lib/dpkg ] && apt-get update -qq && apt-get install -y -qq default-jre-headless; } \
	|| { echo "TorchServe needs Java 11 or newer: sudo apt install default-jre-headless," \
	     "or brew install --cask temurin"; exit 1; }

.venv/.torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	.ci/install-torch $(BIN)/pip
	@touch $@

.venv/.runtime: setup.cfg | .venv/.torch
	$(PIP) --editable '.[cpu,tools]'
	@touch $@

.venv/.development: setup.cfg | .venv/.torch
	$(PIP) --editable '.[cpu,tools,test,lint]'
	$(PIP) --no-deps --upgrade --target .venv/torchserve-0.11.0 torchserve==0.11.0
	@touch .venv/.runtime $@

$(CLIENTS_ENV)/.ready: tests/clients/real/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile --requirement $<
	@touch $@

$(CLIENTS_ENV)/model/adapter_config.json: tests/clients/teach.py $(CLIENTS_ENV)/.ready | .venv/.runtime
	$(BIN)/python -m tests.clients.teach $(@D)

$(EMULATOR_ENV)/.ready: setup.cfg .ci/emulator.yml
	rm -f $(@D)/.xla
	test -x $(@D)/bin/pip || sh -ec '. .ci/conda.sh; CI=true create_env .ci/emulator.yml $(abspath $(@D))'
	$(@D)/bin/pip install --quiet --no-compile --editable . 'transformers==4.57.*'
	@touch $@

# Never with libtpu, which looks for a TPU and asks a cloud's metadata server about it.
$(EMULATOR_ENV)/.xla: $(EMULATOR_ENV)/.ready
	$(@D)/bin/pip install --quiet --no-compile torch_xla==2.9.0 jax==0.7.1
	@touch $@
