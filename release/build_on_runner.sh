#!/bin/bash
# Run build_wheel.sh on a GitHub runner: on Linux with an old glibc, and with nvcc behind cuda_objects.py.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
[ "$RUNNER_OS" != Windows ] || root=$(cygpath --mixed "$PWD")
[ "$RUNNER_OS" != Linux ] || export PYTHON=python3.12
export CMAKE_CUDA_COMPILER_LAUNCHER="$PYTHON;$root/release/cuda_objects.py"

[ "$RUNNER_OS" = Linux ] || exec release/build_wheel.sh
docker run --rm --user "$(id -u):$(id -g)" --workdir "$PWD" \
    --volume "$PWD:$PWD" --volume "$RUNNER_TEMP:$RUNNER_TEMP" --env HOME="$RUNNER_TEMP" \
    --env PYTHON --env LLAMABIND_BACKEND --env CMAKE_PREFIX_PATH --env CUDAToolkit_ROOT --env CUDACXX \
    --env CMAKE_CUDA_COMPILER_LAUNCHER --env CUDA_PART \
    "quay.io/pypa/manylinux_2_28_$(uname -m)" release/build_wheel.sh
