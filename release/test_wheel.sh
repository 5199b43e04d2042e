#!/bin/bash
# Run the default suite on an installed wheel, in a copy of this tree that lacks the package's source.
# It needs build/tiny and vendor/llama.cpp. Usage: release/test_wheel.sh WHEEL [PYTEST_ARGUMENT...]
# PLUGINS names a folder of plug-in wheels. Each is installed through the wheel's extra, as users do.
set -euo pipefail
wheel=$(realpath "$1")
shift
cd "$(dirname "$0")/.."
source release/environment.sh
tree=build/wheel-test/tree

new_environment build/wheel-test/env
backends="" links=()
if [ -n "${PLUGINS:-}" ]; then
    links=(--find-links "$(realpath "$PLUGINS")")
    for plugin in "$PLUGINS"/llamabind_*.whl; do
        name=${plugin##*/llamabind_}
        backends+=,${name%%-*}
    done
fi
# From its own folder, since Git's shell on Windows does not translate a path that has extras.
(cd "$(dirname "$wheel")" && "$bin/python" -m pip install --quiet ${links[@]+"${links[@]}"} "./$(basename "$wheel")[dev,server$backends]")

rm -rf "$tree"
mkdir -p "$tree/build" "$tree/vendor/llama.cpp"
git ls-files --cached --others --exclude-standard -- . ':!llamabind' ':!vendor' | tar -c -T - | tar -x -C "$tree"
cp -r build/tiny "$tree/build/"
cp -r vendor/llama.cpp/{models,ggml,include,docs} "$tree/vendor/llama.cpp/"

cd "$tree"
# With no GPU the suite would pass on the CPU even if a plug-in were not found, or were refused.
for backend in ${backends//,/ }; do
    "$bin/python" -c 'import sys; from llamabind.capi import _loader, _plugins
plugin = _plugins.find(sys.argv[1], _loader.build_info())
sys.exit(plugin.refusal if plugin else f"The {sys.argv[1]} plug-in was not found.")' "$backend"
done
if [ "$(uname -sm)" = "Darwin arm64" ]; then
    "$bin/python" release/chat_on.py metal
fi
# The suite's tolerances are the CPU's, and a runner's GPU is virtual at best.
export GGML_METAL_DEVICES=0 PYTHONWARNINGS="ignore:llamabind was built for"
"$bin/python" -m pytest --numprocesses 2 --dist loadfile -m "not slow and not checkout and not alone" "$@"
"$bin/python" -m pytest -m alone "$@"
