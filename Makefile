PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
# Further arguments to pip, such as "jax==0.10.2".
PINS ?=
# Where gpu-check and bench-scaling keep their figures, and further arguments to their benchmarks.
OUT ?= build
ARGS ?=
# Where the emulated AArch64 Python goes.
ARM ?= build/arm

BIN := $(VENV)/bin
READY := $(VENV)/.ready
NATIVE := $(wildcard runtime/native/*/* pjrt_c_api_shim/native/*)
PACKAGES := codegen hlo pjrt_c_api_shim protos runtime support

# With WHEELS=FOLDER, as `make wheels` fills it, the targets for other machines need no network.
# They then run in PYTHON itself, with the JAX and Triton that it has.
ifdef WHEELS
INSTALLED := build/offline/.ready
RUN := PYTHONPATH=$(abspath build/offline) $(PYTHON)
else
INSTALLED := $(READY)
RUN := $(BIN)/python
endif

.PHONY: setup wheels demo test test-arm test-arm-host demo-arm lint bench bench-scaling libraries bench-jobs bench-peers bench-libraries cliffs replay conformance library-suites stablehlo-data fuzz soak gpu-check gpu-limits gpu-test protos clean

setup: $(READY)

# An editable install has no bytecode, and under PYTHONDONTWRITEBYTECODE would never get any.
$(READY): pyproject.toml setup.cfg $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$(EXTRAS)]" $(PINS)
	$(BIN)/python -m compileall -q jax_plugin $(PACKAGES)
	touch $@

wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip wheel --quiet --disable-pip-version-check --no-deps -w build/wheels . cffi pycparser

build/offline/.ready: $(wildcard $(WHEELS)/*.whl)
	rm -rf $(@D)
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --target $(@D) $(WHEELS)/*.whl
	touch $@

demo: $(READY)
	$(BIN)/python examples/train_transformer.py

test: $(READY)
	$(BIN)/python -m pytest -q -n auto $(TESTS)

$(ARM)/bin/python: tools/arm/prepare
	PYTHON=$(PYTHON) tools/arm/prepare $(ARM)

$(ARM)/.ready: $(ARM)/bin/python setup.cfg $(NATIVE) $(shell find jax_plugin $(PACKAGES) -name '*.py')
	PYTHON=$(PYTHON) tools/arm/install $(ARM)
	touch $@

ARM_PYTEST := $(ARM)/bin/python -m pytest -q
ARM_SAMPLE := $(addprefix tests/, \
	codegen/test_corners.py codegen/test_kernels.py codegen/expansions/test_fft.py \
	codegen/families/cpu/test_pairs.py codegen/families/cpu/test_vector_sorts.py codegen/host/test_buffers.py \
	codegen/kernel/test_bfloats.py codegen/loops/test_partial_sums.py \
	codegen/partitioning/test_resharding.py codegen/passes/fuse/test_fuse_loops.py \
	fuzzing/test_random_programs.py gpu/test_algorithms.py hlo/test_maths.py \
	jax_plugin/test_callbacks.py jax_plugin/test_sharding.py pallas/test_kernels.py \
	pjrt_c_api_shim/test_api.py runtime/test_executables.py runtime/test_store.py support/test_workers.py)

test-arm-host: $(ARM)/.ready
	QEMU_PAGESIZE=65536 $(ARM_PYTEST) tests/runtime/test_host.py tests/runtime/test_linker.py \
		tests/codegen/test_neon.py -k "not mostly_multiply_adds" $(ARGS)

test-arm: test-arm-host
	QEMU_PAGESIZE=16384 QEMU_CPU=neoverse-n1 $(ARM_PYTEST) tests/runtime/test_linker.py $(ARGS)
	$(ARM_PYTEST) $(or $(TESTS),--every 40 $(ARM_SAMPLE)) $(ARGS)

demo-arm: $(ARM)/.ready
	$(ARM)/bin/python examples/train_transformer.py --steps 3

# mypy needs the folders under the package's own name, so it gets a tree of links.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typing && mkdir -p build/typing/jax_kiln
	ln -s $(abspath $(wildcard jax_plugin/*.py) jax_plugin/commands jax_plugin/gates jax_plugin/pallas jax_plugin/reports $(PACKAGES)) build/typing/jax_kiln
	MYPYPATH=build/typing $(BIN)/mypy -p jax_kiln
	MYPYPATH=build/typing $(BIN)/mypy benchmarks examples tools

# The manual's figures. Each is also a module that runs alone, and some take --help.
bench: $(READY)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[bench]" $(PINS)
	$(BIN)/python -m benchmarks.compare --sets everyday hard --chart build/speed.svg
	$(BIN)/python -m benchmarks.compare --sets pallas
	$(BIN)/python -m benchmarks.compare --growth 10
	$(BIN)/python -m benchmarks.compare --rival one-thread
	for each in gemm gpt2 findings waiting sharded fusion overlap; do $(BIN)/python -m benchmarks.$$each || exit; done
	KILN_CALIBRATION=none $(BIN)/python -m benchmarks.predictions --plot build/predictions.svg

bench-scaling: $(INSTALLED)
	mkdir -p $(OUT)
	$(RUN) -m benchmarks.scaling $(ARGS) > $(OUT)/scaling.md
	cat $(OUT)/scaling.md

# The libraries pin their own JAX and need Python 3.12, so they get an environment to themselves.
libraries:
	$(PYTHON) -m venv build/libraries
	build/libraries/bin/python -m pip install --quiet --disable-pip-version-check . -r benchmarks/library-requirements.txt

bench-jobs: libraries
	build/libraries/bin/python -m benchmarks.jobs $(ARGS)

bench-peers:
	$(PYTHON) -m venv build/peers
	build/peers/bin/python -m pip install --quiet --disable-pip-version-check . -r benchmarks/peer-requirements.txt
	build/peers/bin/python -m benchmarks.peers $(ARGS)

bench-libraries: libraries
	build/libraries/bin/python -m benchmarks.compare --sets libraries

cliffs: $(READY)
	$(BIN)/python -m benchmarks.cliffs --first $$(date +%s)

replay: $(READY)
	$(BIN)/python -m tools.replay $(or $(BEFORE),HEAD) $(AFTER) $(ARGS)

conformance: $(READY)
	@test -n "$(JAX)" || { echo "Name a checkout of JAX: make conformance JAX=PATH" >&2; exit 2; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r tools/conformance/requirements.txt
	$(BIN)/python tools/conformance/run.py "$(JAX)" $(FILES)

library-suites: libraries
	@test -n "$(FOLDERS)" || { echo "Name folders of tests: make library-suites FOLDERS=PATH" >&2; exit 2; }
	build/libraries/bin/python -m pip install --quiet --disable-pip-version-check -r benchmarks/library-requirements.txt -r tools/conformance/library-requirements.txt
	build/libraries/bin/python -m tools.conformance.libraries $(FOLDERS) $(ARGS)

stablehlo-data: $(READY)
	@test -n "$(DATA)" || { echo "Name a folder of it: make stablehlo-data DATA=PATH" >&2; exit 2; }
	$(BIN)/python tools/conformance/stablehlo_data.py "$(DATA)"

fuzz: $(READY)
	$(BIN)/python -m tests.fuzzing.fuzz --first $$(date +%s) --seconds 400 --guarded
	$(BIN)/python -m tests.fuzzing.fuzz --first $$(date +%s) --seconds 200 --sharded

soak: $(READY)
	$(BIN)/python -m tests.fuzzing.soak

gpu-check: $(INSTALLED)
	$(RUN) -m benchmarks.gpu_compare --json $(OUT)/gpu.json $(ARGS)

gpu-limits: $(INSTALLED)
	mkdir -p $(OUT)
	$(RUN) -m benchmarks.gpu_limits > $(OUT)/gpu_limits.md
	cat $(OUT)/gpu_limits.md

gpu-test: $(INSTALLED)
	KILN_TEST_PLATFORM=kiln_cuda KILN_TEST_ALL_WORKLOADS=1 KILN_AUTOTUNE=off $(RUN) -m pytest -q -n 8 $(TESTS)

protos: $(READY)
	$(BIN)/python -m grpc_tools.protoc -Iprotos --descriptor_set_out=protos/descriptors.binpb $(notdir $(wildcard protos/*.proto))

clean:
	rm -rf build $(VENV) jax_plugin/*.so
