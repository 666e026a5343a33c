PYTHON ?= python3
COMMA := ,

.PHONY: demo test test-windows test-floors browser test-gpu lint lint-workflows docs bench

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

# Under Wine. For some of the tests: make test-windows TESTS=tests/cli
test-windows:
	scripts/wine.sh -m pytest --light -n auto --dist worksteal -m "not gpu" $(TESTS)

# Each dependency is at the lowest version that pyproject.toml allows. None of these tests needs torch.
FLOOR_TESTS = tests/release tests/storage tests/test_integrations.py tests/test_surface.py \
	tests/checkpoints/test_conversion.py tests/encodings/test_ggml.py::test_random_bytes_decode_to_the_same_values \
	$(patsubst %,tests/cli/test_%.py,diff formats github npu scan show timeline unscale) \
	$(patsubst %,tests/formats/test_%.py,gguf numpy paddle safetensors seal) \
	$(patsubst %,tests/commands/%.py,repair/test_places repair/test_seals test_policy) \
	$(patsubst %,tests/execution/test_%.py,cache cluster) tests/rules/test_cast.py tests/rules/test_magnitudes.py

test-floors: .venv-floors/installed
	.venv-floors/bin/pytest -n auto --dist worksteal -m "not gpu" $(FLOOR_TESTS)

lint: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/mypy --platform win32
	.venv-dev/bin/mypy --platform darwin
	.venv-dev/bin/lint-imports

lint-workflows: .venv-actionlint
	.venv-actionlint/bin/actionlint -shellcheck .venv-actionlint/bin/shellcheck
	.venv-actionlint/bin/shellcheck scripts/wine.sh .ci/run

.venv-actionlint:
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --override-channels --channel conda-forge actionlint shellcheck

docs: .venv/installed
	.venv/bin/tensorcheck rules --format markdown > docs/rules.md

# Installed as a user would have it, which is not editable. For one part: make bench PARTS=scan
bench: .venv-bench/installed
	.venv-bench/bin/pip install -q --no-deps --force-reinstall .
	.venv-bench/bin/python scripts/bench $(PARTS)

.venv/installed: PACKAGES = -e .
.venv-dev/installed: PACKAGES = -e ".[cuda,dev]"
.venv-bench/installed: PACKAGES = "$(if $(shell command -v nvidia-smi),.[cuda$(COMMA)cluster],.[cluster])" ".[hdf5,jax,remote]" accelerate ml_dtypes onnx orbax-checkpoint torch==2.13.0 transformers

# uv finds in seconds which boto3 goes with so old an s3fs, where pip tries hundreds.
.venv-floors/installed: pyproject.toml scripts/floors.py
	$(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install -q uv
	$(PYTHON) scripts/floors.py | .venv-floors/bin/uv pip install -q --python .venv-floors -r - -e . \
		flask flask-cors hypothesis jsonschema junitparser 'ml_dtypes>=0.5' 'moto[s3]' pytest pytest-xdist pyyaml sarif-pydantic
	touch $@

%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install -q $(PACKAGES)
	touch $@
