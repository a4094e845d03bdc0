PYTHON ?= python3
TEST_VENV ?= .venv-test
PYTEST = $(TEST_VENV)/bin/pytest -n 2 --dist loadfile

# Bytecode is compiled on first import, not by pip for every module. Without its cache, each process would pay again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-quick test-thorough coverage bench docs

demo: .venv-demo/installed
	.venv-demo/bin/hitherto build
	.venv-demo/bin/hitherto snapshot delays
	.venv-demo/bin/hitherto backtest monthly

lint: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/ruff check
	$(TEST_VENV)/bin/ruff format --check
	$(TEST_VENV)/bin/mypy
	$(TEST_VENV)/bin/lint-imports

test: $(TEST_VENV)/installed
	$(PYTEST)

test-quick: $(TEST_VENV)/installed
	$(PYTEST) -m "not slow"

# The property tests with fresh seeds and ten times the examples, and every array index in the kernels checked.
test-thorough: $(TEST_VENV)/installed
	NUMBA_BOUNDSCHECK=1 $(PYTEST) -m hypothesis --hypothesis-profile=thorough

coverage: $(TEST_VENV)/installed
	$(PYTEST) --cov=hitherto --cov-report=term:skip-covered

bench: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/python -m benchmarks

# Regenerates docs/reference/api.md and builds site/. A broken link or anchor fails the build.
docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build --strict

.venv-demo/installed: EXTRA = demo
.venv-docs/installed: EXTRA = docs
$(TEST_VENV)/installed: EXTRA = dev
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check --editable ".[$(EXTRA)]"
	touch $@
