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

jobs:
  tiny-models:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - run: make build/tiny/done
      - uses: actions/upload-artifact@v5
        with:
          name: tiny-models
          path: build/tiny

  wheel:
    needs: tiny-models
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, windows-2025]
        backend: [cpu, vulkan, cuda]
        include:
          - backend: vulkan
            sdk: libvulkan-headers libvulkan-loader shaderc spirv-headers glslang<16.4
          - backend: cuda
            sdk: cuda-version=13.1 cuda-nvcc-impl cuda-cudart-dev cuda-cccl libcublas-dev cuda-nvml-dev
          - {os: ubuntu-24.04-arm, backend: cpu}
          - {os: macos-15, backend: metal}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 360  # CUDA's flash attention kernels take hours on four cores
    env:
      LLAMABIND_BACKEND: ${{ matrix.backend }}
    steps:
      - run: git config --global core.longpaths true && git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: matrix.sdk
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: sdk
          create-args: ${{ matrix.sdk }}
          micromamba-root-path: ${{ runner.temp }}/mamba
          init-shell: none
      - if: matrix.sdk
        name: Point the build at the SDK
        run: |
          sdk=${RUNNER_TEMP//\\//}/mamba/envs/sdk
          nvcc=$sdk/bin/nvcc
          if [ "$RUNNER_OS" = Windows ]; then
            sdk=$sdk/Library
            nvcc=$sdk/bin/nvcc.exe
          fi
          {
            echo "CMAKE_PREFIX_PATH=$sdk"
            echo "CUDAToolkit_ROOT=$sdk"
            echo "CUDACXX=$nvcc"
            echo "CIBW_CONTAINER_ENGINE=docker; create_args: --volume $sdk:$sdk"
          } >>"$GITHUB_ENV"
      - name: Build, repair and label
        run: |
          pip install cibuildwheel wheel
          cibuildwheel
          python cmake/label_wheel.py wheelhouse/*.whl
        env:
          CMAKE_GENERATOR: Ninja
          MACOSX_DEPLOYMENT_TARGET: "13.3"
      - uses: actions/download-artifact@v6
        with:
          name: tiny-models
          path: build/tiny
      - name: Run the default suite on the wheel, with the source out of the way
        run: |
          pip install "$(echo wheelhouse/*.whl)[dev,server]"
          rm -r llamabind
          python -m pytest --ignore tests/test_install.py
        env:
          # These runners have no real GPU, and the suite's tolerances are the CPU's.
          GGML_METAL_DEVICES: "0"
          PYTHONWARNINGS: ignore:llamabind was built for
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.os }}-${{ matrix.backend }}
          path: wheelhouse/*.whl

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: wheel-*
          merge-multiple: true
      - run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --generate-notes
          gh release upload --clobber "$GITHUB_REF_NAME" ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
