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
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0", "2.16.0"]
    env:
      # The CPU builds, which are a small fraction of the size.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test TORCH=torch==${{ matrix.torch }}
      - run: make test-slow TORCH=torch==${{ matrix.torch }}
