PYTHON ?= python3

.PHONY: demo test lint gpu-check bench bench-save bench-compare
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python examples/denoise.py

# Idle threads must sleep, not spin, since the test processes share the cores.
test: .venv-test/installed
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 .venv-test/bin/pytest -q -n auto --dist worksteal tests bench --benchmark-disable

lint: .venv-lint/installed
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

# Runs in the environment of $(PYTHON), to find its array libraries. It needs the extra gpu-check; see docs/gpu.md.
gpu-check:
	@nvidia-smi --list-gpus 2>/dev/null | grep GPU || { echo "gpu-check: no NVIDIA GPU was found" >&2; exit 1; }
	NBCONV_TEST_GPU=1 $(PYTHON) -m pytest -q -m cuda tests/cuda/test_kernels.py tests/cuda/test_arrays.py \
		$(patsubst %,tests/api/test_%.py,operators octave layers recordings) tests/cpu/test_conv_kernels.py tests/compat
	$(PYTHON) -m bench.gpu

# For example: make bench ARGS="dense3 octave --rounds 15"
bench: .venv-bench/installed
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
