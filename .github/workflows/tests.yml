name: tests

on:
  pull_request:
  push:
    branches: [main]  # which fills the caches that pull requests read

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cache/ccache
            ~/.cache/huggingface
          key: tests-${{ hashFiles('cmake/**', 'native/**') }}
          restore-keys: tests-
      - run: .ci/run
