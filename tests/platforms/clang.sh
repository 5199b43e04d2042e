#!/bin/bash
# The nearest to a Mac: test a build with Clang and libc++, and then link one for macOS with zig.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/tools.sh

need_packages clang-19 libc++-19-dev libc++abi-19-dev
./build_lib.sh clang
LLAMABIND_LIB_DIR=$PWD/build/clang/lib .venv/bin/pytest tests/backend/test_hazards.py tests/core/test_lifetime.py

export ZIG_TOOLS=$PWD/build/zig
[ -d "$ZIG_TOOLS/ziglang" ] || .venv/bin/pip install --quiet --target "$ZIG_TOOLS" ziglang
for tool in "cc -target aarch64-macos" "c++ -target aarch64-macos" ar ranlib; do
    printf '#!/bin/sh\nexec "%s" %s "$@"\n' "$ZIG_TOOLS/ziglang/zig" "$tool" >"$ZIG_TOOLS/${tool%% *}"
    chmod +x "$ZIG_TOOLS/${tool%% *}"
done
./build_lib.sh macos
