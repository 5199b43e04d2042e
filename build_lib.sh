#!/bin/sh
# Build the native libraries alone, into build/PRESET/lib.
# Usage: ./build_lib.sh [PRESET [CMAKE_OPTION...]]
# LLAMABIND_LLAMA_CPP selects a llama.cpp other than the pinned commit.
set -eu
source=${LLAMABIND_LLAMA_CPP:-}
[ ! -d "$source" ] || source=$(cd "$source" && pwd)
cd "$(dirname "$0")"
preset=${1:-cpu}
[ $# -eq 0 ] || shift

# Build tools that the machine lacks are installed in a private environment.
python=${PYTHON:-python3}
needs=""
command -v cmake >/dev/null || needs="$needs cmake"
command -v ninja >/dev/null || needs="$needs ninja"
[ -f vendor/llama.cpp/CMakeLists.txt ] || "$python" -c "import unearth" 2>/dev/null || needs="$needs unearth"
if [ -n "$needs" ]; then
    [ -x build/tools/bin/pip ] || "$python" -m venv build/tools
    # shellcheck disable=SC2086
    build/tools/bin/pip install --quiet unearth $needs
    PATH="$PWD/build/tools/bin:$PATH"
    python=build/tools/bin/python
fi

cmake --preset "$preset" --log-level=WARNING --no-warn-unused-cli -DLLAMABIND_LLAMA_CPP="$source" \
    -DPython_EXECUTABLE="$("$python" -c 'import sys; print(sys.executable)')" "$@"
cmake --build "build/$preset"
echo "Built $PWD/build/$preset/lib"
