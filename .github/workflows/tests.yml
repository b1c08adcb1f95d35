# The README's two commands, on the oldest and newest Python. `.ci/run` is the full check.
name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install .
      - run: ref3d train --tp 2 --pp 2 --dp 2
      - run: python -m pip install ".[test]"
      - run: pytest -q -n auto
        env:
          PYTHONUTF8: "1" # the tests read the docs and the source, which Windows would take for cp1252
