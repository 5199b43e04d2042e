#!/bin/bash
# Build a GPU preset's plug-in, and a base wheel for this machine, into build/PRESET/wheel.
# It fetches the toolchain that the machine lacks.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/tools.sh
preset=$1
options=()
./build_lib.sh cpu  # before the SDK is in the environment

use_release_sdk() {
    local sdk=$PWD/build/$preset-sdk
    if [ ! -s "$sdk/variables" ]; then
        need_micromamba
        release/sdk.sh "$preset" "$sdk" >"$sdk.new"
        mv "$sdk.new" "$sdk/variables"
    fi
    while read -r variable; do export "${variable?}"; done <"$sdk/variables"
}

if [ "$preset" = vulkan ] && [ -z "${VULKAN_SDK:-}" ]; then
    use_release_sdk
elif [ "$preset" = cuda ] && ! nvidia-smi >/dev/null 2>&1; then
    use_release_sdk
    # With no GPU to run it, take what is quickest to compile: PTX for the oldest
    # architecture, and no flash attention kernels, which alone take over half an hour on one core.
    options=(-DCMAKE_CUDA_ARCHITECTURES=75-virtual -DGGML_CUDA_FA=OFF)
fi

./build_lib.sh "$preset" "${options[@]}"
rm -rf "build/$preset/wheel"
pack=(.venv/bin/pip wheel --quiet --no-deps --wheel-dir "build/$preset/wheel")
LLAMABIND_LIB_DIR=$PWD/build/$preset/lib "${pack[@]}" "./plugins/$preset"
LLAMABIND_LIB_DIR=$PWD/build/cpu/lib "${pack[@]}" .
.venv/bin/python release/label_wheel.py "build/$preset/wheel"/*.whl
