#!/bin/bash
# Install a backend's SDK from conda-forge with micromamba, and print the variables that point a build at it.
# Usage: release/sdk.sh cuda|vulkan FOLDER
set -euo pipefail
backend=$1 sdk=${2//\\//}

if [ "$backend" = vulkan ]; then
    # A later glslang emits what the matching optimizer rejects.
    packages=(libvulkan-headers libvulkan-loader shaderc spirv-headers 'glslang<16.4')
else
    # Driver 580 is CUDA 13.0, and torch pins that runtime too.
    packages=(cuda-version=13.0 cuda-nvcc-impl cuda-cudart-dev libcublas-dev)
    [ "${OS:-}" = Windows_NT ] || packages+=(cuda-driver-dev)  # on Windows, cuda-cudart-dev has it
fi
micromamba create --yes --override-channels --channel conda-forge --prefix "$sdk" "${packages[@]}" >&2

nvcc=bin/nvcc
if [ "${OS:-}" = Windows_NT ]; then
    sdk=$sdk/Library nvcc=bin/nvcc.exe
fi
echo "CMAKE_PREFIX_PATH=$sdk"
if [ "$backend" = cuda ]; then
    "${PYTHON:-python3}" -m pip install --quiet --target "$sdk" 'nvidia-nvml-dev==13.0.*' >&2
    echo "CUDAToolkit_ROOT=$sdk"
    echo "CUDACXX=$sdk/$nvcc"
fi
