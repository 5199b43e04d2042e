#!/bin/bash
# Run the default suite on an installed wheel, in a copy of this tree that lacks the package's source.
# It needs build/tiny and vendor/llama.cpp. Usage: release/test_wheel.sh WHEEL [PYTEST_ARGUMENT...]
set -euo pipefail
wheel=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
source release/environment.sh
tree=build/wheel-test/tree

new_environment build/wheel-test/env
# From its own folder, since Git's shell on Windows does not translate a path that has extras.
(cd "$(dirname "$wheel")" && "$bin/python" -m pip install --quiet "./$(basename "$wheel")[dev,server]")

rm -rf "$tree"
mkdir -p "$tree/build" "$tree/vendor/llama.cpp"
git ls-files --cached --others --exclude-standard -- . ':!llamabind' ':!vendor' | tar -c -T - | tar -x -C "$tree"
cp -r build/tiny "$tree/build/"
cp -r vendor/llama.cpp/{models,ggml,include,docs} "$tree/vendor/llama.cpp/"

cd "$tree"
# The suite's tolerances are the CPU's, and a runner has no real GPU.
export GGML_METAL_DEVICES=0 PYTHONWARNINGS="ignore:llamabind was built for"
"$bin/python" -m pytest --numprocesses 2 --dist loadfile -m "not slow and not checkout and not alone" "$@"
"$bin/python" -m pytest -m alone "$@"
