name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  linux:
    name: Linux, all checks and tests
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/check --all

  pythons:
    name: Linux, each Python and the oldest dependencies
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Put the runner's conda on the PATH
        run: echo "$CONDA/condabin" >> "$GITHUB_PATH"
      - run: scripts/pythons

  macos:
    name: macOS
    runs-on: macos-latest
    timeout-minutes: 120
    env:
      PYTEST_ADDOPTS: --basetemp=/tmp/pytest # Some tests put sockets there, whose paths must be short.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install
        run: >-
          python -m pip install --constraint constraints.txt --editable ".[torch,pandas,ui]"
          pytest pytest-timeout hypothesis tqdm
      - name: What differs on macOS
        run: python -m pytest --quiet tests/system
      - name: The quick tier
        if: ${{ !cancelled() }}
        run: python -m tests.quick
      - name: Local workers and groups
        if: ${{ !cancelled() }}
        run: >-
          python -m pytest --quiet
          tests/backends/test_local.py
          tests/faults/test_limits.py
          tests/faults/test_trial_failures.py
          tests/parallel/test_groups.py
          tests/parallel/test_elastic.py
          tests/servers/test_training.py

  windows:
    name: Windows
    runs-on: windows-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"] # The clocks of the first are coarse.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        run: >-
          python -m pip install --editable ".[pandas,sklearn,ui]"
          pytest pytest-timeout hypothesis tqdm
      - name: Inline runs, Tuner, SearchCV, results and the dashboard
        run: >-
          python -m pytest --quiet
          tests/system/test_layer.py
          tests/system/test_windows_calls.py
          tests/system/test_windows_runs.py
      # The tests that are left out send SIGKILL, start workers, or remove a folder that is in use.
      - name: The ordinary tests of those features
        if: ${{ !cancelled() }}
        run: >-
          python -m pytest --quiet
          tests/api/test_tuner.py
          --deselect tests/api/test_tuner.py::test_trials_that_are_out_survive_a_kill
          --deselect tests/api/test_tuner.py::test_a_folder_that_was_removed_begins_anew
          --deselect tests/api/test_tuner.py::test_it_continues_a_run_of_tune_that_has_no_checkpoints
          tests/backends/test_inline.py
          --deselect tests/backends/test_inline.py::test_what_needs_a_process_is_refused
          tests/results/test_results.py
          --deselect tests/results/test_results.py::test_load_is_safe_during_a_live_run
          --deselect tests/results/test_results.py::test_load_imports_and_unpickles_nothing
