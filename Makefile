PYTHON ?= python3

.PHONY: demo test lint bench bench-save bench-compare
.PRECIOUS: .venv-%/installed

demo: .venv-demo/installed
	.venv-demo/bin/python examples/denoise.py

test: .venv-test/installed
	.venv-test/bin/pytest -q -n auto --dist worksteal tests bench --benchmark-disable

lint: .venv-lint/installed
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

# For example: make bench ARGS="dense3 octave --rounds 15"
bench: .venv-bench/installed
	.venv-bench/bin/python -m bench $(ARGS)

bench-save: .venv-test/installed
	.venv-test/bin/pytest -q bench --benchmark-save=baseline

bench-compare: .venv-test/installed
	.venv-test/bin/pytest -q bench --benchmark-compare --benchmark-compare-fail=min:25%

# Each environment holds the project and the extra of the same name.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@
