"""Builds a store as Ollama's `manifest` package lays one out."""

import hashlib
import json
from pathlib import Path

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def blob(store, content):
    """Store a file, a text or a JSON value, and return its digest and size."""
    if isinstance(content, Path):
        data = content.read_bytes()
    else:
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"digest": f"sha256:{digest}", "size": len(data)}


def manifest(store, layers):
    """`layers` has a pair of kind and content for each."""
    config = {"mediaType": "application/vnd.docker.container.image.v1+json"}
    return {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": config | blob(store, {"model_format": "gguf"}),
        "layers": [
            {"mediaType": f"application/vnd.ollama.image.{kind}", **blob(store, content)}
            for kind, content in layers
        ],
    }


def add(store, place, *pairs, **layers):
    """`place` is "model/tag" in the library, or "host/namespace/model/tag"."""
    prefix = "registry.ollama.ai/library" if place.count("/") == 1 else ""
    path = store / "manifests" / prefix / place
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest(store, [*pairs, *layers.items()])))
    return path


def add_list(store, place, **layers_by_runner):
    """The newer layout: a link to a list that has a manifest for each runner."""
    children = [
        {"mediaType": MANIFEST, "runner": runner, **blob(store, manifest(store, layers.items()))}
        for runner, layers in layers_by_runner.items()
    ]
    listing = {"mediaType": "application/vnd.ollama.manifest.list.v2+json", "manifests": children}
    path = store / "manifests-v2/ollama.com/library" / place
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(f"../../../../blobs/{blob(store, listing)['digest'].replace(':', '-')}")
