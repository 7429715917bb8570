PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
KIT ?= build/gpu-kit
KIT_PYTHON ?= 3.12
GPU_PYTHON := build/gpu-venv/bin/python
GPU_READY := build/gpu-venv/.installed
# The oldest and the newest that firebrick/export/torch_versions.py names.
TORCH_VERSIONS ?= 2.11.0 2.16.0
TORCH_TESTS ?= tests/export/test_torch_compat.py tests/export/capture tests/export/ops \
	tests/export/test_free_sizes.py tests/compile/sizes \
	tests/runtime/test_optimizers.py tests/runtime/test_schedules.py \
	tests/tools/verification/test_verify.py tests/tools/jit_steps

.PHONY: demo test test-slow test-arm test-wine test-torch test-ptx test-cuda test-gpu gpu-kit lint bench bench-gpu

demo: $(READY)
	$(BIN)/python examples/forecast/demo.py

# Two workers fill two cores, and torch's own threads would spin while they wait for one.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

test-slow: $(VENV)/.peers
	$(BIN)/python -m pytest -q -m slow

test-arm: $(READY) build/aarch64/.installed
	$(BIN)/python -m pytest -q -m slow tests/compile/test_other_processors.py

test-wine: $(READY) build/windows/.installed
	$(BIN)/python -m pytest -q -m slow tests/runtime/test_platforms.py

test-torch: $(TORCH_VERSIONS:%=build/torch-%/.installed)
	set -e; for version in $(TORCH_VERSIONS); do \
		build/torch-$$version/bin/python -m pytest -q $(TORCH_TESTS); \
	done

test-ptx: $(READY)
	$(BIN)/python -m pytest -q -m "" tests/compile/gpu/test_benchmark_kernels.py

test-cuda: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 -m "" tests/compile/gpu

test-gpu: $(GPU_READY)
	GPU_KIT=$(abspath $(KIT)) $(GPU_PYTHON) -m pytest -q --noconftest tests/compile/gpu/test_device.py

gpu-kit: $(KIT)/.built

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.speed.training

bench-gpu: $(GPU_READY)
	$(GPU_PYTHON) -m benchmarks.speed.gpu $(KIT) $(MODELS)

# torch goes first and pinned, so that the range in pyproject.toml does not pull a newer one.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[build,hf,text,demo,dev]"
	touch $@

# PyPI's torch brings CUDA's libraries, so each of these takes several gigabytes.
build/torch-%/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --editable ".[build,hf]" torch==$* expecttest hypothesis pytest
	touch $@

$(VENV)/.peers: $(READY)
	$(BIN)/pip install --quiet --editable ".[peers]"
	touch $@

# Debian's Python for Arm, with the runtime's wheels. It needs Debian's mmdebstrap and qemu-user.
build/aarch64/.installed: | $(READY)
	rm -rf $(@D) && mkdir -p $(@D)
	mmdebstrap --variant=extract --architectures=arm64 --include=python3.11,libstdc++6 \
		bookworm $(@D) http://deb.debian.org/debian
	$(BIN)/pip install --quiet --target $(@D)/packages --only-binary :all: --python-version 3.11 \
		--platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 .
	touch $@

# conda-forge's Python for Windows, with the runtime's wheels. It needs micromamba and 64-bit Wine.
build/windows/.installed: | $(READY)
	rm -rf $(@D) && mkdir -p $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D))/python --platform win-64 \
		--override-channels --channel conda-forge python=3.11
	$(BIN)/pip install --quiet --target $(@D)/packages --only-binary :all: --python-version 3.11 \
		--platform win_amd64 .
	WINEPREFIX=$(abspath $(@D))/prefix WINEDEBUG=-all wine winecfg -v win10
	touch $@

# Bricks for cuda, and wheels for the GPU machine's Python. It is built once, and needs no GPU.
$(KIT)/.built:
	$(MAKE) $(READY)
	$(BIN)/python -m benchmarks.speed.gpu $(KIT) $(MODELS) --build
	$(BIN)/python -m tests.support.target_models $(KIT) cuda
	$(BIN)/python -m tests.support.gpu_models $(KIT)
	$(BIN)/pip download --quiet --dest $(KIT)/wheels --only-binary :all: --python-version $(KIT_PYTHON) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 . pytest
	$(BIN)/pip wheel --quiet --wheel-dir $(KIT)/wheels --no-deps .
	touch $@

# It sees the machine's own packages, for the sake of a torch that has CUDA.
$(GPU_READY): $(KIT)/.built
	$(PYTHON) -m venv --clear --system-site-packages $(@D)
	$(GPU_PYTHON) -m pip install --quiet --no-index --find-links $(KIT)/wheels firebrick pytest
	touch $@
