name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 4 * * 1"  # a new release of a dependency needs no commit to break things
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    name: ${{ matrix.os }}, ${{ matrix.qt }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        qt: [pyqt6, pyside6]
        include:
          - { qt: pyqt6, python: "3.11" }
          - { qt: pyside6, python: "3.13" }
    env:
      QT_API: ${{ matrix.qt }}
      PYTEST_QT_API: ${{ matrix.qt }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install Xvfb and Qt's libraries
        if: runner.os == 'Linux'
        run: sudo bash .ci/install-system-packages
      - name: Install OpenGL in software
        if: runner.os == 'Windows'
        uses: pyvista/setup-headless-display-action@v4
        with:
          pyvista: false
      - name: Make room for a laptop's window
        if: runner.os == 'Windows'
        shell: powershell
        run: Set-DisplayResolution -Width 1920 -Height 1080 -Force
      - name: Install the Qt binding
        run: pip install "napari[$QT_API]>=0.10,<0.11"
      - name: Test, as the README says
        run: pip install -c constraints-dev.txt -e ".[dev]" && pytest
        env:
          PYTEST_ADDOPTS: --slow

  newest:
    name: The newest dependencies
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: sudo bash .ci/install-system-packages
      - run: pip install uv
      - run: bash .ci/check-newest "$RUNNER_TEMP" --slow

  checks:
    name: Lint, types, layers and installs
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: sudo bash .ci/install-system-packages
      - run: pip install -c constraints-dev.txt -e ".[dev]"
      - run: bash .ci/check "$RUNNER_TEMP"
