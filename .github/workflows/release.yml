# Builds the wheels, and tests each as installed. For a tag, it then attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - name: Check that the tag is this version's
        if: github.ref_type == 'tag'
        run: grep --line-regexp --fixed-strings "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml

      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none

      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal

      - run: scripts/build-wheel

      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ runner.arch }}
          path: dist/*.whl
          if-no-files-found: error

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        # The oldest releases that are supported, the Neuron SDK's Python and PyTorch, and the newest.
        stack:
          - { python: "3.11", jax: "0.10", torch: "2.13" }
          - { python: "3.12", jax: "0.11", torch: "2.14" }
          - { python: "3.15", jax: "0.12", torch: "2.16" }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.stack.python }}

      - uses: actions/download-artifact@v8
        with:
          name: wheel-${{ runner.arch }}
          path: dist

      - run: pip install --no-cache-dir 'jax==${{ matrix.stack.jax }}.*' 'torch==${{ matrix.stack.torch }}.*' transformers

      - run: scripts/test-wheel dist/*.whl

  draft:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-*
          merge-multiple: true

      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.whl >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --title "opentrn ${GITHUB_REF_NAME#v}" \
            --notes "CHANGELOG.md lists what is new, and how to upgrade." ./*.whl SHA256SUMS
