PYTHON ?= python3
VENV   ?= .venv
RUNS   ?= runs
BIN    := $(VENV)/bin

# The generator is deliberately old and lives apart from the main environment: its stubs run on
# every newer grpcio and protobuf, but on no older one. pyproject.toml's floors match it.
PROTOC_VENV     ?= .venv-protoc
PROTOC_PACKAGES := grpcio-tools==1.71.0 mypy-protobuf==5.1.0 protobuf==7.37.1
PROTOS          := $(wildcard protos/rainband/v1/*.proto)
STUBS           := src/rainband/v1

# Where test-environments keeps its Pythons and their packages between runs.
ENVIRONMENTS ?= build/environments

# A peer in the benchmarks, which leave it out if this is missing.
export TORCHFT_VENV ?= .venv-torchft
SITE_PACKAGES       := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# A machine with a GPU usually has its own PyTorch, which these targets leave as it is.
FROM_SOURCE = PYTHONPATH="$$(printf '%s:' "$$PWD"/src "$$PWD"/services/*)$$PYTHONPATH"
REQUIRE_GPU = $(PYTHON) -c 'import torch, sys; sys.exit(not torch.cuda.is_available())' 2>/dev/null \
	|| { echo "There is no GPU that the PyTorch of $(PYTHON) can use, so nothing was run." >&2; exit 1; }

# $(call require,PROGRAMS) names those that are missing.
require = missing=$$(for name in $(1); do command -v $$name >/dev/null || printf ' %s' $$name; done); \
	test -z "$$missing" || { echo "This needs programs that are not on PATH:$$missing" >&2; exit 1; }

# docs/deploy.md says where they come from.
DEPLOY_PROGRAMS := ip tc nft nsenter sysctl vde_switch wirefilter curl dockerd docker docker-compose debootstrap \
	etcd kube-apiserver kube-controller-manager kubectl helm munged slurmctld slurmd sbatch

ARITHMETIC := $(patsubst %,tests/e2e/test_%.py,\
	synchronous downpour elastic averaging evaluation schedules sparse steps)
FAULTS     ?= tests/faults

# Tests of real processes mostly wait. tests/conftest.py says which of them stay together.
IN_TWO := -n 2 --dist loadgroup

# The demo and the tests need only the first.
INSTALLED        := $(VENV)/.installed
DEV_INSTALLED    := $(VENV)/.installed-dev
PROTOC_INSTALLED := $(PROTOC_VENV)/.installed

# pip would compile on one core, and every package's own tests too.
PIP_INSTALL = $(BIN)/python -m pip install --disable-pip-version-check --no-compile -c constraints.txt
COMPILE     = $(BIN)/python -m compileall -qq -j0 -x '/tests/|/testing/_internal/' $(VENV)/lib src services || true

# $(call protoc,DIR) writes the stubs under DIR/rainband/v1.
protoc = PATH="$(abspath $(PROTOC_VENV))/bin:$$PATH" python -m grpc_tools.protoc -I protos \
	--python_out=$(1) --grpc_python_out=$(1) \
	--mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

.DEFAULT_GOAL := help
.PHONY: help install demo test test-long test-slow test-network test-grpc test-kernels test-gpu test-protocol \
	test-buckets test-partitions test-deploy test-environments test-console screenshots chaos soak lint format protos check-protos \
	bench bench-scaling bench-time-to-accuracy bench-accuracy bench-transfer bench-embeddings \
	bench-buckets bench-listings bench-sweep bench-gpu bench-recovery bench-torchft-env bench-round-trips \
	bench-slow-links bench-language bench-kernels bench-rules bench-outer-step

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-23s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: $(DEV_INSTALLED) ## Create the virtual environment, with Rainband and every tool for working on it

demo: $(INSTALLED) ## Train the digits example on 2 workers
	@mkdir -p $(RUNS)
	$(BIN)/rainband train examples/digits.py --workers 2 --epochs 30 --lr 0.01 \
		--out "$$(mktemp -d "$(RUNS)/digits-$$(date +%Y%m%d-%H%M%S)-XXX")"

test: $(INSTALLED) ## Run the tests; ARGS goes to pytest, as in ARGS="-k elastic"
	$(BIN)/pytest $(IN_TWO) $(ARGS)

test-long: $(INSTALLED) ## Run the simulations, and the tests that mostly start, kill and restart processes
	$(BIN)/pytest $(IN_TWO) -m "long and not slow" $(ARGS)

test-slow: $(INSTALLED) ## Test installs, other frameworks, pretrained and very large models; downloads distilgpt2
	$(PIP_INSTALL) -q -e '.[lightning,transformers]' mlflow-skinny
	@$(COMPILE)
	$(BIN)/pytest -m slow $(ARGS)

test-environments: $(INSTALLED) ## Train on conda-forge's Python, and on the oldest and newest dependencies; needs micromamba
	@$(call require,micromamba)
	TEST_ENVIRONMENTS="$(abspath $(ENVIRONMENTS))" $(BIN)/pytest tests/environments $(ARGS)

test-buckets: $(INSTALLED) ## Read data from a real S3 server, and restore a cluster from it; needs SeaweedFS's weed
	@$(call require,weed)
	$(PIP_INSTALL) -q -e '.[s3]'
	$(BIN)/pytest tests/buckets $(ARGS)

test-network: ## Repeat the arithmetic and fault tests on lanes, without shared memory
test-grpc: ## The same on gRPC alone
test-network test-grpc: test-%: $(INSTALLED)
	TEST_TRANSPORT=$* $(BIN)/pytest $(IN_TWO) -m "not slow" $(FAULTS) $(ARITHMETIC) $(ARGS)

test-partitions: $(INSTALLED) ## Cut links, close ports and shut everything down in mid-run; needs root
	@$(call require,ip nft tc nsenter)
	$(BIN)/pytest $(IN_TWO) tests/partitions $(ARGS)

test-kernels: $(DEV_INSTALLED) ## Run the Triton kernels in the interpreter, and compile them
	$(BIN)/pytest tests/kernels $(ARGS)

test-protocol: $(INSTALLED) ## Lint the protos, compare them with each release's, and call a cluster; needs buf and grpcurl
	@$(call require,buf grpcurl)
	$(BIN)/pytest tests/protocol_tools $(ARGS)

test-console: $(DEV_INSTALLED) ## Drive the console over http and https in Chromium, which must be on PATH
	printf '%s\n' http https | xargs -P 2 -I SCHEME env TEST_CONSOLE=SCHEME $(BIN)/pytest tests/browser $(ARGS)

screenshots: $(DEV_INSTALLED) ## Picture every page of the console in build/screenshots
	$(BIN)/python -m tests.browser.gallery build/screenshots

test-deploy: $(INSTALLED) ## Run the images, Compose, the chart, Slurm and partitions for real; needs root
	@$(call require,$(DEPLOY_PROGRAMS))
	$(BIN)/pytest tests/deploy $(ARGS)

test-gpu: ## Run the kernels and every mode on a GPU, from the source tree
	@$(REQUIRE_GPU)
	$(FROM_SOURCE) $(PYTHON) -m pytest --gpu -m "" tests/kernels tests/groups/test_faults.py \
		--ignore tests/kernels/test_compiling.py $(ARGS)

bench-gpu: ## Measure whole runs beside DDP on a GPU, from the source tree; needs root; ARGS=--list
	$(FROM_SOURCE) $(PYTHON) benchmarks/speed.py --gpu $(ARGS)

bench-kernels: ## Measure each kernel on a GPU, from the source tree
	@$(REQUIRE_GPU)
	$(FROM_SOURCE) $(PYTHON) benchmarks/gpu_kernels.py $(ARGS)

chaos: $(INSTALLED) ## Inflict 100 random faults and cuts, as root; or ARGS="--faults 300 --jobs 3"
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(INSTALLED) ## Check that memory and open files stay level; or ARGS="--steps 2000 --runs 10"
	$(BIN)/python -m tests.chaos.soak $(ARGS)

lint: $(DEV_INSTALLED) check-protos ## Check style, types, import rules and the generated stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(DEV_INSTALLED) ## Format the code and apply ruff's safe fixes
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: $(PROTOC_INSTALLED) ## Generate the stubs from protos/
	$(call protoc,src)
	@for stub in $(STUBS)/*_pb2.py; do \
		name=$$(basename $$stub _pb2.py); \
		test -f protos/rainband/v1/$$name.proto || rm -v $(STUBS)/$${name}_pb2*; \
	done

check-protos: $(PROTOC_INSTALLED) ## Check that the generated stubs are current
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(call protoc,"$$fresh") && \
	if ! diff -rq -x '__*' "$$fresh/rainband/v1" $(STUBS); then \
		echo "The stubs in $(STUBS) do not match protos/; run 'make protos'." >&2; exit 1; \
	fi

bench: $(DEV_INSTALLED) ## Measure speed beside DDP and other peers, and draw docs/speed.svg; ARGS=--list
	$(BIN)/python benchmarks/speed.py $(or $(ARGS),--plots docs)

bench-recovery: $(INSTALLED) ## Time the pause after a worker or a server is killed, beside torchft; needs root
	$(BIN)/python benchmarks/recovery.py $(ARGS)

bench-round-trips: $(INSTALLED) ## Time one stream with a round trip of 100 ms, beside bare TCP; needs root
	$(BIN)/python benchmarks/round_trips.py $(ARGS)

bench-slow-links: $(INSTALLED) ## Measure how busy workers stay on 20 Mbit/s links; needs root; ARGS selects cases
	$(BIN)/python benchmarks/slow_links.py $(ARGS)

bench-language: $(INSTALLED) ## Compare a transformer's loss, bytes and time in diloco; needs root; ARGS selects a part
	$(BIN)/python benchmarks/language.py $(ARGS)

bench-outer-step: $(INSTALLED) ## Time diloco's isotropic outer step for GPT-2 small
	$(BIN)/python benchmarks/outer_step.py $(ARGS)

bench-torchft-env: $(TORCHFT_VENV)/.installed ## Install torchft, as a peer for bench, bench-recovery and bench-slow-links

bench-scaling: $(INSTALLED) ## Measure start-up, a model ten times as large, and 256 workers
	$(BIN)/python benchmarks/scaling.py $(ARGS)

bench-time-to-accuracy: $(INSTALLED) ## Race DDP to 0.86 on Fashion-MNIST over slow links; needs root
	$(BIN)/python benchmarks/time_to_accuracy.py $(ARGS)

bench-accuracy: $(INSTALLED) ## Check Fashion-MNIST accuracy in every mode; ARGS selects cases
	$(BIN)/python benchmarks/accuracy.py $(ARGS)

bench-embeddings: $(INSTALLED) ## Time a step with sparse tables of 1M and 10M rows, beside DDP
	$(BIN)/python benchmarks/embeddings.py $(ARGS)

bench-buckets: $(INSTALLED) ## Compare reading data from an S3 server and from a disk; needs SeaweedFS's weed
	@$(call require,weed)
	$(PIP_INSTALL) -q -e '.[s3]'
	$(BIN)/python benchmarks/buckets.py $(ARGS)

bench-listings: $(INSTALLED) ## Time `runs` and `show` with 10,000 stored runs
	$(BIN)/python benchmarks/listings.py $(ARGS)

bench-sweep: $(INSTALLED) ## Time a sweep of 12 short trials beside 12 `rainband train` commands
	$(BIN)/python benchmarks/sweep.py $(ARGS)

bench-rules: $(INSTALLED) ## Measure what following a script's variables costs a step
	$(BIN)/python benchmarks/rules.py $(ARGS)

bench-transfer: $(INSTALLED) ## Measure push and pull of a 40 MB model beside bare TCP
	$(BIN)/python benchmarks/transfer.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Rainband needs Python 3.11 or newer; name one, as in 'make PYTHON=python3.12'." >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(PIP_INSTALL) -e '.[examples,test]'
	@$(COMPILE)
	@touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(PIP_INSTALL) -e '.[dev]'
	@$(COMPILE)
	@touch $@

# It borrows the main environment's packages, so that every contestant has the same torch, and
# with addsitedir its editable Rainband too.
$(TORCHFT_VENV)/.installed: constraints-torchft.txt | $(INSTALLED)
	$(BIN)/python -m venv --clear $(TORCHFT_VENV)
	$(TORCHFT_VENV)/bin/python -m pip install --disable-pip-version-check -q --no-deps -r $<
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(TORCHFT_VENV)/bin/python $(SITE_PACKAGES))/main.pth"
	@touch $@

# --no-deps: mypy-protobuf needs a newer protobuf than grpcio-tools allows, and the compiler in
# grpcio-tools is native code that never loads it.
$(PROTOC_INSTALLED): Makefile
	test -x $(PROTOC_VENV)/bin/python || $(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/python -m pip install --disable-pip-version-check -q --no-deps \
		$(PROTOC_PACKAGES)
	@touch $@
