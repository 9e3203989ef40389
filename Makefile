PYTHON ?= python3

.PHONY: wheel demo docs test test-host test-cuda test-versions test-floors test-newest lint gpu-targets gpu-check bench bench-save bench-compare
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python examples/denoise.py

# A wheel that holds the CPU's kernels, compiled. They go into a copy of the package, so this one stays plain source.
wheel: .venv-wheel/installed
	rm -rf build/wheel && mkdir -p build/wheel && cp -R nbconv pyproject.toml README.md build/wheel
	cd build/wheel && for level in avx2 avx512 neon; do echo "Compiling for $$level"; \
		_NBCONV_LEVEL=$$level ../../.venv-wheel/bin/python -c "from nbconv.cpu.ahead import ship; ship()" || exit; done
	.venv-wheel/bin/python -m build --wheel --outdir dist build/wheel

# Idle threads must sleep, not spin, since the test processes share the cores.
# Many tests start a process, which without bytecode would parse its libraries afresh.
# And the C library would hand each large array's pages back to the system, which must then clear them again.
PYTEST = MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=536870912 PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(1) .venv-$(or $(2),test)/bin/pytest -q -n auto --dist worksteal
SOFTGPU = SOFTGPU_DEVICES=2 .venv-test/bin/python tests/softgpu/run

test: test-host test-cuda

test-host: .venv-test/installed
	.venv-test/bin/python -m nbconv warmup 2>/dev/null
	$(call PYTEST) -m "not cuda and not slow" tests bench --benchmark-disable

# The compiled kernels, on a stand-in driver that does no work until something waits for it.
test-cuda: .venv-test/installed
	@if $(SOFTGPU) --check; then $(call PYTEST,$(SOFTGPU) --late) -m "cuda and not slow" tests; \
	else echo "The CUDA tests were skipped."; fi

# The tests of other libraries' arrays, on the oldest releases that pyproject.toml allows and on the newest.
# This downloads gigabytes. The newest releases may need a newer Python: pass it as NEWEST_PYTHON.
NEWEST_PYTHON ?= $(PYTHON)
UV = .venv-versions/bin/uv
INTEROP_TESTS = tests/interop tests/onnx/test_loading.py tests/onnx/test_networks.py tests/api/test_conv_operator.py tests/api/test_ndimage_filters.py

test-versions: test-floors test-newest

test-floors: .venv-versions/installed
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-floors
	$(UV) pip compile --quiet --python .venv-floors --resolution lowest-direct --no-deps \
		--extra torch --extra jax --extra dask --extra xarray --extra onnx pyproject.toml --output-file .venv-floors/floors.txt
	$(UV) pip install --quiet --python .venv-floors --constraints .venv-floors/floors.txt --editable ".[test-interop]"
	$(call PYTEST,,floors) -m "not cuda and not slow" $(INTEROP_TESTS)

test-newest: .venv-versions/installed
	$(UV) venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install --quiet --python .venv-newest --editable ".[test-interop]"
	$(call PYTEST,,newest) -m "not cuda and not slow" $(INTEROP_TESTS)

# The reference imports every module, and so needs the tests' libraries.
docs: .venv-test/installed
	rm -rf docs/generated
	.venv-test/bin/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: .venv-lint/installed
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

# The GPU's targets that need no GPU. Its times need an idle machine; ARGS=--counts leaves them out.
gpu-targets: .venv-test/installed
	.venv-test/bin/python -m bench.gpu_targets $(ARGS)

# Runs in the environment of $(PYTHON), to find its array libraries. It needs the extra gpu-check; see docs/gpu.md.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(ARGS)

# For example: make bench ARGS="dense3 octave --rounds 15"
# OpenVINO and the networks' packages come without their dependencies, which would add telemetry and torchvision.
bench: .venv-bench/installed
	.venv-bench/bin/python -m pip install --quiet --disable-pip-version-check --no-deps openvino \
		dynamic-network-architectures monai timm
	.venv-bench/bin/python -m bench $(ARGS)

bench-save: .venv-test/installed
	.venv-test/bin/pytest -q bench --benchmark-save=baseline

# With BASE=<git ref>, times that commit and the working tree in turns. Without it, compares with the saved run.
bench-compare: .venv-test/installed
ifdef BASE
	.venv-test/bin/python -m bench.compare $(BASE) $(ARGS)
else
	.venv-test/bin/pytest -q bench --benchmark-compare --benchmark-compare-fail=min:25%
endif

# Each environment holds the project and the extra of the same name.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$*]"
	touch $@
