# Builds and tries the sdist and the wheels, and keeps them as artifacts. It publishes nothing.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]
  pull_request:
    paths: [".github/**", CMakeLists.txt, "native/**", pyproject.toml]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make dist
      - name: Install the sdist and try it
        run: |
          python -m venv "$RUNNER_TEMP/clean"
          "$RUNNER_TEMP/clean/bin/pip" install dist/*.tar.gz
          "$RUNNER_TEMP/clean/bin/python" .github/smoke.py
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    strategy:
      fail-fast: false
      matrix:
        # Each builds for its own processor, so that every wheel is tried on real hardware.
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install cibuildwheel
        run: |
          python -m pip install "pip>=25.1"
          python -m pip install --group wheels
      - name: Build the wheels and try each
        run: python -m cibuildwheel
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  # The same system, compilers and script as in tests/platforms, which runs this build under Wine.
  windows-wheels:
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 20
    steps:
      - name: Install the compilers
        run: |
          apt-get update
          apt-get install -y --no-install-recommends \
            bzip2 ca-certificates git python3 clang-19 lld-19 llvm-19 g++-mingw-w64-x86-64-posix
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: python3 .github/cross.py windows ${{ matrix.python }} build --tests
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-windows-${{ matrix.python }}
          path: build/wheel/*.whl
          if-no-files-found: error
      - uses: actions/upload-artifact@v6
        with:
          name: core-tests-windows-${{ matrix.python }}
          path: build/cmake/tests/native/core_tests.exe
          if-no-files-found: error

  windows:
    needs: windows-wheels
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        install: [wheelhouse/*.whl]
        include:
          - python: "3.13"
            install: . # compiled by Visual Studio's clang-cl
    runs-on: windows-2025
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v7
        with:
          pattern: "*-windows-${{ matrix.python == '3.11' && '3.11' || '3.12' }}"
          merge-multiple: true
          path: wheelhouse
      - run: wheelhouse/core_tests.exe
      - run: python -m pip install ${{ matrix.install }}
      - run: python .github/smoke.py
      - run: python tests/one_text/hashes.py | diff --strip-trailing-cr - tests/one_text/hashes.json
