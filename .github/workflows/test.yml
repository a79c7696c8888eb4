name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: make lint
      # Ray calls cloud metadata addresses, so the tests get loopback as their only network.
      # Without CI, the tests whose real components only .ci/run installs are skipped, not failed.
      - run: >-
          sudo .ci/isolated setpriv --reuid="$(id -u)" --regid="$(id -g)" --clear-groups
          env -u CI HOME="$HOME" PATH="$PATH" make --keep-going test test-all
