name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  whole:
    name: All tests on Linux
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint test demo

  light:
    name: Without torch on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[test]"
      - run: python -m pytest --light -n auto --dist worksteal -m "not gpu"

  action:
    name: The action on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Save a sound array and a damaged one
        run: |
          python -m pip install numpy
          python -c "import numpy as np; np.save('sound one.npy', [0.5, 2.0]); np.save('damaged.npy', [0.5, np.nan])"
      - uses: ./
        with:
          paths: sound one.npy
          args: --strict
      - id: damaged
        uses: ./
        continue-on-error: true
        with:
          paths: damaged.npy
      - run: test "$VERDICT" = fail
        env:
          VERDICT: ${{ steps.damaged.outputs.verdict }}
