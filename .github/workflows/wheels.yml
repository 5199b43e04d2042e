name: wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

# No job checks out the submodule: the build fetches the pinned commit itself.
jobs:
  tiny-models:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: make build/tiny/done
      - uses: actions/upload-artifact@v7
        with:
          name: tiny-models
          path: build/tiny

  wheel:
    needs: tiny-models
    strategy:
      fail-fast: false
      matrix:
        # Later Windows images have Visual Studio 2026, which CUDA 13.0 refuses.
        os: [ubuntu-24.04, windows-2022]
        backend: [cpu, vulkan, cuda]
        include:
          - {os: ubuntu-24.04-arm, backend: cpu}
          - {os: macos-15, backend: metal}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 360  # CUDA for seven architectures takes hours on four cores
    env:
      LLAMABIND_BACKEND: ${{ matrix.backend }}
      PYTHON: python
    steps:
      - run: git config --global core.longpaths true && git config --global core.autocrlf false
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: matrix.backend == 'cuda' || matrix.backend == 'vulkan'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: matrix.backend == 'cuda' || matrix.backend == 'vulkan'
        name: Install the SDK
        run: release/sdk.sh "$LLAMABIND_BACKEND" "$RUNNER_TEMP/sdk" >>"$GITHUB_ENV"
      - if: runner.os == 'Linux'
        name: Build on an old glibc
        run: >-
          docker run --rm --user "$(id -u):$(id -g)" --workdir "$PWD"
          --volume "$PWD:$PWD" --volume "$RUNNER_TEMP:$RUNNER_TEMP"
          --env HOME="$RUNNER_TEMP" --env PYTHON=python3.12
          --env LLAMABIND_BACKEND --env CMAKE_PREFIX_PATH --env CUDAToolkit_ROOT --env CUDACXX
          "quay.io/pypa/manylinux_2_28_$(uname -m)" release/build_wheel.sh
      - if: runner.os != 'Linux'
        name: Build
        run: release/build_wheel.sh
      - uses: actions/download-artifact@v8
        with:
          name: tiny-models
          path: build/tiny
      - run: release/test_wheel.sh wheelhouse/*.whl
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.backend }}
          path: wheelhouse/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    concurrency: release
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-*
          merge-multiple: true
          path: wheelhouse
      - run: release/publish.sh "$GITHUB_REF_NAME" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: make docs && mv dist/manual dist/index/manual
      - uses: actions/upload-pages-artifact@v4
        with:
          path: dist/index
      - id: pages
        uses: actions/deploy-pages@v4
