# Tests Trainium kernels and graphs on an ordinary runner. Copy it to .github/workflows/trainium.yml.
#
# It expects tests in tests/, HLO in graphs/, and two repository variables:
#   OPENTRN_URL       the git URL that you take opentrn from
#   OPENTRN_REVISION  the commit to use. A branch would be built once, and then stay in the cache
name: trainium

on: [push, pull_request]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  emulate:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        chip: [trn1, trn2]
    env:
      # NKI, JAX and PyTorch all read this one.
      NEURON_PLATFORM_TARGET_OVERRIDE: ${{ matrix.chip }}
      # The longest that a graph may take on the modelled chip, in nanoseconds.
      BUDGET_NS: 1000000
    steps:
      - uses: actions/checkout@v7

      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"

      - id: wheel
        uses: actions/cache@v5
        with:
          path: ~/opentrn-wheel
          key: opentrn-ubuntu-24.04-${{ runner.arch }}-${{ vars.OPENTRN_REVISION }}

      - name: Build opentrn
        if: steps.wheel.outputs.cache-hit != 'true'
        env:
          SOURCE: git+${{ vars.OPENTRN_URL }}@${{ vars.OPENTRN_REVISION }}
          RUSTUP_TOOLCHAIN: "1.95"
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
          pip wheel --no-deps --wheel-dir ~/opentrn-wheel "$SOURCE"

      - name: Install
        run: |
          pip install ~/opentrn-wheel/*.whl pytest

      - name: Run the tests under the sanitizer
        run: |
          OPENTRN_CHECK=1 opentrn exec -- python -m pytest tests

      - name: Compile, verify and check each graph
        run: |
          mkdir -p out
          for graph in graphs/*.hlo; do
            neff=out/$(basename "$graph" .hlo).neff
            opentrn compile "$graph" --target "$NEURON_PLATFORM_TARGET_OVERRIDE" --output "$neff"
            opentrn verify "$neff" --hlo "$graph"
            opentrn check "$neff"
          done

      - name: Hold each graph to the budget
        run: |
          for neff in out/*.neff; do
            opentrn profile "$neff" --html "${neff%.neff}.html" --json | python -c '
          import json, os, sys
          profile = json.load(sys.stdin)
          print(profile["program"], "takes", profile["total_ns"], "ns")
          sys.exit(profile["total_ns"] > float(os.environ["BUDGET_NS"]))'
          done

      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: profiles-${{ matrix.chip }}
          path: out/*.html
