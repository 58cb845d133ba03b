PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
CXX_FILES := $(shell find native tests -name '*.cpp' -o -name '*.h')
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run run-weights bench-weights test test-services test-engines test-faults test-install soak dist lint format bench bench-sync bench-shards bench-sequences bench-window bench-ucx test-arm clean

run: $(VENV)/built ## Two processes share a model's KV. ARGS="--model NAME" picks another model.
	@$(BIN)/python examples/prefix_reuse.py $(ARGS)

run-weights: $(VENV)/built ## One process trains a model, and two others follow its weights.
	@$(BIN)/python examples/live_weights.py $(ARGS)

test: $(VENV)/built
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-services: $(VENV)/built build/ucx ## Needs root, and the servers that .ci/run installs. The tests start them.
	tests/runs/install_emulator.sh
	$(BIN)/python tests/release.py
	$(BIN)/python -m pytest -m services --numprocesses 2 --dist loadfile $(ARGS)

test-engines: ## Real vLLM, SGLang, LMCache and AIBrix: 4 GB and about half an hour. Needs iproute2.
	PYTHON=$(PYTHON) engine_tests/run $(ARGS)

test-faults: $(VENV)/built ## Kills, sanitizers and fuzzing. Needs Clang, etcd and PostgreSQL. Set CAMPAIGN_SEED and CAMPAIGN_SCALE.
	$(BIN)/python tests/campaign/builds.py
	$(BIN)/python -m pytest -m campaign --numprocesses 3 --dist worksteal tests/campaign tests/cli/test_conventions.py $(ARGS)

test-install: $(VENV)/built ## Builds HEAD's packages, and uses them as another user. Needs root, micromamba and what .ci/run installs.
	$(BIN)/python -m pytest -m install --verbose tests/install $(ARGS)

soak: $(VENV)/built ## Fails unless memory and descriptors stay flat for 30 minutes.
	$(BIN)/python benchmarks/soak.py $(ARGS)

dist: $(VENV)/installed ## An sdist, and a wheel for this host, in dist/.
	$(PIP) build
	$(BIN)/python -m build

lint: $(VENV)/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/built ## Needs root, micromamba, iproute2, rsync, and 10 GB of temporary disk.
	$(BIN)/python benchmarks/cache_beside_peers.py --record --chart build/speed.svg $(ARGS)
	$(BIN)/python benchmarks/cache_under_load.py --record
	$(BIN)/python benchmarks/fleet.py
	$(BIN)/python benchmarks/node_at_rest.py
	$(BIN)/python benchmarks/node_restart.py
	$(BIN)/python benchmarks/shared_node.py
	$(MAKE) bench-weights bench-sync bench-shards bench-sequences
	$(BIN)/python benchmarks/ledger.py

bench-weights: $(VENV)/built build/loaders ## The part of `make bench` that is beside gloo, rsync and the loaders of files.
	PYTHONPATH=tests:build/loaders $(BIN)/python benchmarks/weights_beside_peers.py --record

SYNC_BENCH := $(BIN)/python benchmarks/sync_beside_rsync.py
bench-sync: $(VENV)/built build/rclone ## The part of `make bench` that is beside rsync and rclone.
	PATH=$(CURDIR)/build/rclone/bin:$$PATH $(SYNC_BENCH) --record --peers rsync rclone typer
	$(SYNC_BENCH) --record --peers rsync one_stream --rounds 3 --data 256MiB --delay 20
	$(SYNC_BENCH) --record --peers one_stream --rounds 3 --data 512MiB --delay 80 --trees large
	$(SYNC_BENCH) --traffic

SHARDS_BENCH := PYTHONPATH=build/litdata $(BIN)/python benchmarks/shards_beside_peers.py --record
bench-shards: $(VENV)/built build/litdata ## The part of `make bench` that is beside webdataset, LitData and datasets.
	$(SHARDS_BENCH) --kinds 1KiB npy tensor 110KiB
	$(SHARDS_BENCH) --rounds 3 --kinds 1KiB --refill
	$(SHARDS_BENCH) --rounds 3 --kinds 1KiB --workers 2 --peers
	$(SHARDS_BENCH) --rounds 3 --kinds jsonl parquet --samples 100000

bench-sequences: $(VENV)/built build/litdata ## The part of `make bench` for packed tokens.
	PYTHONPATH=build/litdata $(BIN)/python benchmarks/sequences_beside_litdata.py --record

bench-window: $(VENV)/built build/litdata ## What a shuffle with a window costs, and how good it is. Nothing is timed.
	PYTHONPATH=build/litdata $(BIN)/python benchmarks/window_beside_streaming.py

# ucx_perftest listens on every interface, so it gets a network of its own.
bench-ucx: $(VENV)/built ## Needs iproute2.
	unshare --map-root-user --net sh -c 'ip link set lo up && \
		UCX_TLS=tcp UCX_NET_DEVICES=lo $(BIN)/python benchmarks/beside_ucx_perftest.py && \
		UCX_TLS=shm $(BIN)/python benchmarks/beside_ucx_perftest.py'

test-arm: ## The copy kernels under emulation. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
	mkdir -p build
	aarch64-linux-gnu-g++ -std=c++20 -O2 -static -Inative tests/native/kernels.cpp native/copy/crc32c.cpp \
		-o build/kernels-aarch64
	qemu-aarch64 build/kernels-aarch64

clean:
	rm -rf $(VENV) build dist

build/ucx:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge ucx=1.22

build/loaders: benchmarks/weights_peers.txt $(VENV)/installed
	rm -rf $@ && $(PIP) --no-deps --target $@ --requirement $<

build/rclone:
	micromamba create --yes --quiet --prefix $(CURDIR)/$@ --channel conda-forge rclone=1.73

build/litdata: benchmarks/shards_peers.txt $(VENV)/installed
	rm -rf $@ && $(PIP) --no-deps --target $@ --requirement $<

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tensorway needs Python 3.11 or later. Run: make PYTHON=python3.11")'
	@echo "Installing the development environment into $(VENV); the first time takes a few minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) pip
	$(PIP) --group dev
	touch $@

$(VENV)/built: $(VENV)/installed CMakeLists.txt src/eic.py $(filter native/%,$(CXX_FILES))
	$(PIP) --no-build-isolation --editable .
	touch $@
