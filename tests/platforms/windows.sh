#!/bin/bash
# Cross-compile with Clang, and test in a Windows Python under Wine. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/platforms/tools.sh

need_packages clang-19 g++-mingw-w64-x86-64-posix wine wine64
./build_lib.sh windows

home="$PWD/build/wine/José 測試"
[ -f "$home/python/python.exe" ] || conda_create "$home/python" --platform win-64 python=3.11 --no-pyc
install_foreign windows "$home/python/Lib/site-packages" --platform win_amd64 colorama
copy_tests "$home/checkout"

# Rust's library, and so llguidance, wants a DLL that Wine 8 lacks.
x86_64-w64-mingw32-gcc-posix -shared -o "$home/python/bcryptprimitives.dll" tests/platforms/random.c -ladvapi32

export WINEPREFIX=$PWD/build/wine/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
[ -d "$WINEPREFIX" ] || WINEDLLOVERRIDES="mscoree,mshtml=" wineboot --init
export WINEDLLOVERRIDES=ucrtbase=n # Wine's own C runtime lacks functions that NumPy calls
export HF_HOME="Z:${HF_HOME:-$HOME/.cache/huggingface}" LLAMABIND_CACHE="Z:$home/cache"
(($#)) || set -- tests/kernels tests/core tests/engine tests/backend/test_hazards.py tests/files/test_local.py
cd "$home/checkout"
# Under Wine, Python fails to start unless its streams are pipes.
: | wine ../python/python.exe -m pytest --basetemp=../temp "$@" 2>&1 | cat
