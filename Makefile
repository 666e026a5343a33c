PYTHON ?= python3
COMMA := ,

.PHONY: demo test browser test-gpu lint docs bench

demo: .venv/installed
	.venv/bin/python scripts/demo.py

test: .venv-dev/installed browser
	.venv-dev/bin/pytest -n auto --dist worksteal -m "not gpu"

# The HTML reports are tested in the system's Chromium, which root installs on Debian, or else in Playwright's.
browser: .venv-dev/installed
	command -v chromium \
	|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
	|| .venv-dev/bin/playwright install --only-shell chromium

# The tests of CuPy's arrays run if it is installed in .venv-dev.
test-gpu: .venv-dev/installed
	.venv-dev/bin/pytest -n auto --maxprocesses 8 -m gpu

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

docs: .venv/installed
	.venv/bin/tensorcheck rules --format markdown > docs/rules.md

# Installed as a user would have it, which is not editable. For one part: make bench PARTS=scan
bench: .venv-bench/installed
	.venv-bench/bin/pip install -q --no-deps --force-reinstall .
	.venv-bench/bin/python scripts/bench $(PARTS)

.venv/installed: PACKAGES = -e .
.venv-dev/installed: PACKAGES = -e ".[cuda,dev]"
.venv-bench/installed: PACKAGES = "$(if $(shell command -v nvidia-smi),.[cuda$(COMMA)cluster],.[cluster])" ml_dtypes onnx torch==2.13.0

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install -q $(PACKAGES)
	touch $@
