#!/bin/bash
# Attach wheelhouse/ to a tag's release, and write dist/index for the wheels of every release.
# The index links to the releases, since GitHub Pages holds only 1 GB. Usage: release/publish.sh TAG REPOSITORY_URL
set -euo pipefail
cd "$(dirname "$0")/.."
tag=$1 repository=$2

gh release view "$tag" >/dev/null 2>&1 || gh release create "$tag" --generate-notes
gh release upload --clobber "$tag" wheelhouse/*.whl

rm -rf build/released
gh release list --exclude-drafts --limit 1000 --json tagName --jq '.[].tagName' | while read -r each; do
    assets=$(gh release view "$each" --json assets --jq '.assets[].name')
    if [[ $assets == *.whl* ]]; then
        gh release download "$each" --pattern '*.whl' --dir "build/released/$each"
    fi
done
make index WHEELS=build/released WHEEL_URL="$repository/releases/download"
