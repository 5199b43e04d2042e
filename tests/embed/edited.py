import json
import shutil

from huggingface_hub import snapshot_download

import llamabind as lb


def copied(name, folder, changes):
    """A hub checkpoint with these keys set in its JSON files."""
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    source = snapshot_download(name, allow_patterns=wanted, ignore_patterns=["o*/*"])
    shutil.copytree(source, folder)
    for file, keys in changes.items():
        path = folder / file
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))
    return folder


def edited(name, folder, changes):
    return lb.convert(copied(name, folder / "source", changes), folder / "m.gguf")
