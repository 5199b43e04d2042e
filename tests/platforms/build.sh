#!/bin/bash
# Build one preset's wheel into build/PRESET/wheel, fetching the toolchain that the machine lacks.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/tools.sh
preset=$1
options=()

if [ "$preset" = vulkan ] && [ -z "${VULKAN_SDK:-}" ]; then
    sdk=$PWD/build/vulkan-sdk
    [ -x "$sdk/bin/glslc" ] || conda_create "$sdk" libvulkan-headers libvulkan-loader shaderc spirv-headers \
        'glslang<16.4'  # later ones emit what the matching optimizer rejects
    options=("-DCMAKE_PREFIX_PATH=$sdk")
elif [ "$preset" = cuda ]; then
    # One architecture. With no GPU to run it, take what is quickest to compile: PTX for the
    # oldest, and no flash attention kernels, which alone take over half an hour on one core.
    if nvidia-smi >/dev/null 2>&1; then
        options=(-DCMAKE_CUDA_ARCHITECTURES=native)
    else
        options=(-DCMAKE_CUDA_ARCHITECTURES=75-virtual -DGGML_CUDA_FA=OFF)
    fi
    if [ ! -f "$(dirname "$(realpath "$(command -v nvcc)")")/../include/cublas_v2.h" ]; then
        blas=$PWD/build/cublas/nvidia/cu13
        [ -d "$blas" ] || .venv/bin/pip install --quiet --no-deps --target build/cublas \
            'nvidia-cublas==13.0.*' 'nvidia-nvml-dev==13.0.*'
        options+=("-DCMAKE_CUDA_FLAGS=-I$blas/include" "-DCMAKE_INCLUDE_PATH=$blas/include"
            "-DCUDA_cublas_LIBRARY=$blas/lib/libcublas.so.13" "-DCUDA_cublasLt_LIBRARY=$blas/lib/libcublasLt.so.13")
    fi
fi

./build_lib.sh "$preset" "${options[@]}"
rm -rf "build/$preset/wheel"
LLAMABIND_LIB_DIR=$PWD/build/$preset/lib .venv/bin/pip wheel --quiet --no-deps --wheel-dir "build/$preset/wheel" .
.venv/bin/python cmake/label_wheel.py "build/$preset/wheel"/*.whl
