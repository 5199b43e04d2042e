#!/bin/bash
# Build the portable wheel of LLAMABIND_BACKEND into wheelhouse/: a plug-in for cuda or vulkan, and otherwise
# the base wheel. With LLAMABIND_LIB_DIR, it packs the lib folder of an earlier run and compiles nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
source release/environment.sh
folder=build/release-${LLAMABIND_BACKEND:-default}
project=. theirs=()
if [[ ${LLAMABIND_BACKEND:-} =~ ^(cuda|vulkan)$ ]]; then
    project=./plugins/$LLAMABIND_BACKEND
    theirs=(--exclude libllamabind-ggml-base.so --exclude llamabind-ggml-base.dll)  # the base wheel has it
fi

# MSVC cannot compile our CPU kernels. Visual Studio's Clang can, and its code links with MSVC's.
if [ "${OS:-}" = Windows_NT ]; then
    export CC=${CC:-clang-cl} CXX=${CXX:-clang-cl} CMAKE_GENERATOR=Ninja
fi

rm -rf "$folder/plain" "$folder/repaired"
new_environment "$folder/env"
"$bin/python" -m pip install --quiet wheel "auditwheel; sys_platform == 'linux'" \
    "patchelf; sys_platform == 'linux'" "delvewheel; sys_platform == 'win32'"
LLAMABIND_PORTABLE=ON MACOSX_DEPLOYMENT_TARGET=13.3 \
    "$bin/python" -m pip wheel --verbose --no-deps --wheel-dir "$folder/plain" \
    -Cbuild-dir="$("$bin/python" -c 'import os, sys; print(os.path.abspath(sys.argv[1]))' "$folder")" "$project"

# The drivers' libraries come from the user's machine, and NVIDIA's other libraries are pip dependencies.
case $(uname -s) in
Linux)
    PATH=$bin:$PATH auditwheel repair --exclude 'libcu*' --exclude 'libvulkan*' "${theirs[@]}" \
        --wheel-dir "$folder/repaired" "$folder"/plain/*.whl
    ;;
Darwin) # it needs only the system's libraries
    cp -r "$folder/plain" "$folder/repaired"
    ;;
*) # this adds msvcp140.dll, which Python does not bring
    "$bin/delvewheel" repair --analyze-existing --ignore-existing --no-mangle-all \
        --exclude 'nvcuda.dll;cudart64_13.dll;cublas64_13.dll;cublasLt64_13.dll;vulkan-1.dll' "${theirs[@]}" \
        --wheel-dir "$folder/repaired" "$folder"/plain/*.whl
    ;;
esac
"$bin/python" release/label_wheel.py "$folder"/repaired/*.whl
mkdir -p wheelhouse
cp "$folder"/repaired/*.whl wheelhouse/
