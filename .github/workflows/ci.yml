name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: debian:12
      # The suites make network namespaces and mounts, and keep nodes in /dev/shm.
      options: --privileged --init --shm-size=4g
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends bzip2 ca-certificates g++ git make python3-dev python3-venv
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # tests/release.py builds the first release from the history.
      # In a container, the checkout belongs to another user.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: micromamba create --yes --quiet --prefix /opt/python3.13 --channel conda-forge python=3.13
      - run: .ci/run
        env:
          EMULATOR_PYTHON: /opt/python3.13/bin/python
