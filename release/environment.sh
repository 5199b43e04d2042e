# Usage: new_environment FOLDER. It sets `bin` to the folder of that environment's programs.
# shellcheck shell=bash
new_environment() {
    "${PYTHON:-python3}" -m venv --clear "$1"
    bin=$PWD/$1/bin
    [ -d "$bin" ] || bin=$PWD/$1/Scripts
}
