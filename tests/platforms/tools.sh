# What the scripts for other platforms share. They need Debian or Ubuntu on x86-64.
# shellcheck shell=bash

need_packages() {
    local missing=() sudo=()
    for package in "$@"; do
        dpkg -s "$package" >/dev/null 2>&1 || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

need_micromamba() {
    if ! command -v micromamba >/dev/null; then
        need_packages curl bzip2
        mkdir -p build/tools
        curl -fsSL https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-64.tar.bz2 |
            tar -xj -C build/tools bin/micromamba
        PATH=$PWD/build/tools/bin:$PATH
    fi
}

# Usage: conda_create FOLDER ARGUMENT...
conda_create() {
    need_micromamba
    micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$@"
}

# Installs a preset's build and the tests' needs for another platform's Python, which pip cannot run.
# Usage: install_foreign PRESET SITE_PACKAGES PIP_ARGUMENT...
install_foreign() {
    local lib=build/$1/lib site=$2
    shift 2
    if [ ! -d "$site/pytest" ]; then
        local needs
        mapfile -t needs < <(.venv/bin/python -c \
            'from importlib.metadata import requires; print(*(r for r in requires("llamabind") if ";" not in r), sep="\n")')
        .venv/bin/pip install --quiet --target "$site" --python-version 3.11 --only-binary=:all: --no-compile \
            --no-warn-conflicts "$@" "${needs[@]}" pytest pytest-timeout hypothesis psutil pydantic
    fi
    rm -rf "$site/llamabind"
    cp -r llamabind "$site/"
    cp -r "$lib" "$site/llamabind/capi/native"
    .venv/bin/python cmake/generate_ffi.py "$lib" "$site/llamabind/capi/_ffi.py"
}

# A folder with the tests and their models but no source, so that they use the installed package.
copy_tests() {
    rm -rf "$1"
    mkdir -p "$1/build" "$1/vendor/llama.cpp"
    cp -r tests pyproject.toml "$1/"
    cp -r build/tiny "$1/build/"
    ln -s "$PWD/vendor/llama.cpp/models" "$1/vendor/llama.cpp/"
}
