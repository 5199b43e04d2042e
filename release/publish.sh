#!/bin/bash
# Attach what is in wheelhouse/ to a tag's release, and write dist/index for the wheels of every release.
# The index links to the releases, since GitHub Pages holds only 1 GB. Usage: release/publish.sh TAG REPOSITORY_URL
set -euo pipefail
cd "$(dirname "$0")/.."
tag=$1 repository=$2

release/check_tag.sh "$tag"
shopt -s nullglob
wheels=(wheelhouse/*.whl)
if ((${#wheels[@]} == 0)); then
    echo "No wheel passed its tests, so there is nothing to publish." >&2
    exit 1
fi

gh release view "$tag" >/dev/null 2>&1 || gh release create "$tag" --generate-notes
# A second run adds what is missing and replaces nothing, since users' lock files hold the hashes.
published=$(gh release view "$tag" --json assets --jq '.assets[].name')
for file in "${wheels[@]}" wheelhouse/cuda-objects-*.tar; do
    grep -qxF "$(basename "$file")" <<<"$published" || gh release upload "$tag" "$file"
done

rm -rf build/released
gh release list --exclude-drafts --limit 1000 --json tagName --jq '.[].tagName' | while read -r each; do
    assets=$(gh release view "$each" --json assets --jq '.assets[].name')
    if [[ $assets == *.whl* ]]; then
        gh release download "$each" --pattern '*.whl' --dir "build/released/$each"
    fi
done
make index WHEELS=build/released WHEEL_URL="$repository/releases/download"
