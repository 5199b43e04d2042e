#!/bin/bash
# Test the VNNI kernels on any CPU with AVX2, through SIMDe and under the sanitizers. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/tools.sh

[ -d build/simde ] || conda_create "$PWD/build/simde" simde
./build_lib.sh vnni
LLAMABIND_LIB_DIR=$PWD/build/vnni/lib ASAN_OPTIONS=detect_leaks=0 \
    LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
    .venv/bin/pytest tests/kernels "$@"
