"""From a model's configuration to the class that serves it."""

from typing import Any

import llamabind as lb
from llamabind.backend.weights import Kind, kind_of
from llamabind.core.loading import LoadOptions
from llamabind.files import source
from llamabind.files.header import read_model

Spec = dict[str, Any]


def _only(spec: Spec, *keys: str) -> Spec:
    return {key: spec[key] for key in keys if key in spec}


def verify(spec: Spec) -> None:
    found = source.locate(spec["source"], spec.get("revision"))
    source.verify(found.weights(), source.check_digests(spec["sha256"]))


def _kind(spec: Spec) -> Kind:
    if spec.get("sha256"):
        verify(spec)  # before anything parses the file
    return kind_of(read_model(source.locate(spec["source"], spec.get("revision")).path(None)))


def size(spec: Spec) -> int:
    if _kind(spec) is not Kind.GENERATOR:
        return lb.inspect(spec["source"], **_only(spec, "revision")).size * 3 // 2
    options = _only(spec, "n_ctx", "kv_type", "flash_attention", "revision")
    # The total is much the same anywhere, and an isolated model's parent should start no driver.
    return lb.estimate(spec["source"], device="cpu", **options).total


def load(spec: Spec) -> Any:
    """Options about generating apply only to models that generate."""
    encoder = {Kind.EMBEDDER: lb.Embedder, Kind.RERANKER: lb.Reranker}.get(_kind(spec))
    options = {
        k: v for k, v in spec.items() if k not in ("source", "preload", "isolated", "sha256")
    }
    if encoder:
        return encoder(spec["source"], **_only(options, "threads", *LoadOptions.__annotations__))
    return (lb.IsolatedEngine if spec.get("isolated") else lb.Engine)(spec["source"], **options)
