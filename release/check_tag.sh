#!/bin/bash
# Fail unless a tag names the version in pyproject.toml. Usage: release/check_tag.sh TAG
set -euo pipefail
cd "$(dirname "$0")/.."
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
if [ "$1" != "v$version" ]; then
    echo "The tag is $1, but pyproject.toml has version $version. Tag v$version, or change the version." >&2
    exit 1
fi
