# Builds and tests one wheel for wheels.yml. With `part`, it only compiles a share of the CUDA kernels.
name: wheel

on:
  workflow_call:
    inputs:
      os: {type: string, required: true}
      backend: {type: string, required: true}
      part: {type: string, default: ""}

defaults:
  run:
    shell: bash

jobs:
  wheel:
    runs-on: ${{ inputs.os }}
    timeout-minutes: 180
    env:
      LLAMABIND_BACKEND: ${{ inputs.backend }}
      CUDA_PART: ${{ inputs.part }}
      IS_PLUGIN: ${{ inputs.backend == 'cuda' || inputs.backend == 'vulkan' }}
      PYTHON: python
    steps:
      - run: git config --global core.longpaths true && git config --global core.autocrlf false
      - uses: actions/checkout@v6  # without the submodule: the build fetches the pinned commit itself
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - if: env.IS_PLUGIN == 'true'
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: env.IS_PLUGIN == 'true'
        name: Install the SDK
        run: release/sdk.sh "$LLAMABIND_BACKEND" "$RUNNER_TEMP/sdk" >>"$GITHUB_ENV"

      - if: inputs.backend == 'cuda'
        name: Take the CUDA objects of the last release
        continue-on-error: true  # what is missing is compiled
        env:
          GH_TOKEN: ${{ github.token }}
          SYSTEM: ${{ inputs.os }}
        run: release/fetch_objects.sh "cuda-objects-$SYSTEM.tar" build/cuda-objects/known
      - if: inputs.backend == 'cuda' && inputs.part == ''
        name: Take the CUDA objects of this run
        continue-on-error: true
        uses: actions/download-artifact@v8
        with:
          pattern: part-${{ inputs.os }}-cuda-*
          merge-multiple: true
          path: build/cuda-objects/known

      - name: Build
        continue-on-error: ${{ inputs.part != '' }}  # a part alone may not link
        run: release/build_on_runner.sh
      - if: inputs.part != '' && !cancelled()
        uses: actions/upload-artifact@v7
        with:
          name: part-${{ inputs.os }}-cuda-${{ inputs.part }}
          path: build/cuda-objects/used
          if-no-files-found: error
          overwrite: true

      # What was built is kept before it is tested, so that a failed test loses no hours of compiling.
      - if: inputs.part == ''
        uses: actions/upload-artifact@v7
        with:
          name: built-${{ inputs.os }}-${{ inputs.backend }}
          path: wheelhouse/*.whl
          if-no-files-found: error
          overwrite: true
      - if: inputs.backend == 'cuda' && inputs.part == ''
        env:
          SYSTEM: ${{ inputs.os }}
        run: tar -cf "build/cuda-objects-$SYSTEM.tar" -C build/cuda-objects/used .
      - if: inputs.backend == 'cuda' && inputs.part == ''
        uses: actions/upload-artifact@v7
        with:
          name: objects-${{ inputs.os }}
          path: build/cuda-objects-*.tar
          overwrite: true

      - if: inputs.part == ''
        uses: actions/download-artifact@v8
        with:
          name: tiny-models
          path: build/tiny
      - if: env.IS_PLUGIN == 'false'
        name: Test the base wheel
        run: release/test_wheel.sh wheelhouse/*.whl
      - if: env.IS_PLUGIN == 'true' && inputs.part == ''
        uses: actions/download-artifact@v8
        with:
          name: passed-${{ inputs.os }}-cpu
          path: build/base
      - if: env.IS_PLUGIN == 'true' && inputs.part == ''
        name: Test the plug-in with the base wheel
        run: PLUGINS=wheelhouse release/test_wheel.sh build/base/*.whl
      - if: inputs.part == ''
        uses: actions/upload-artifact@v7
        with:
          name: passed-${{ inputs.os }}-${{ inputs.backend }}
          path: wheelhouse/*.whl
          overwrite: true
