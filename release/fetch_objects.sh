#!/bin/bash
# Unpack an archive from the latest release that has it. Usage: release/fetch_objects.sh NAME FOLDER
# The objects are kept with the releases because one tag's run cannot read the cache of another's.
set -euo pipefail
name=$1 folder=$2
mkdir -p "$folder"
for tag in $(gh release list --exclude-drafts --limit 20 --json tagName --jq '.[].tagName'); do
    if gh release download "$tag" --pattern "$name" --dir "$folder"; then
        (cd "$folder" && tar -xf "$name" && rm "$name")
        exit
    fi
done
echo "No release has $name, so everything will be compiled."
