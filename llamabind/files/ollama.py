"""Models in Ollama's local store, which llamabind reads and never writes.

A name leads to a manifest, whose layers are files in `blobs/`, named by their digests. The
generation settings in the small layers become metadata, as though the GGUF held them.
"""

import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from llamabind import checks
from llamabind.errors import Error, InvalidInputError, ModelLoadError
from llamabind.files.header import Header

SCHEME = "ollama://"
MAX_LAYER_BYTES = 16 << 20  # of a manifest, or of a layer that is not a GGUF
BLOB = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_NAME = re.compile(
    r"(?:(?:(\w[\w.:-]{0,349})/)?(\w[\w-]{0,79})/)?(\w[\w.-]{0,79})(?::(\w[\w.-]{0,79}))?", re.A
)
_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
)  # a user's, and the Linux service's
_PUBLIC_HOSTS = ("ollama.com", "registry.ollama.ai")
_LAYER = "application/vnd.ollama.image."
_APPLIED_LAYERS = {"model", "projector", "params", "system", "messages"}
# A draft model only adds speed, Ollama ignores "embed" too, and we use the GGUF's own template.
_UNUSED_LAYERS = {"license", "draft", "embed", "template", "prompt"}
_GENERAL, _OURS = "general.sampling.", "llamabind.generation."
_KEYS = {
    **{n: _GENERAL + n for n in ("top_k", "top_p", "min_p")},
    **{n: _GENERAL + n for n in ("mirostat", "mirostat_tau", "mirostat_eta")},
    **{n: _OURS + n for n in ("typical_p", "frequency_penalty", "presence_penalty")},
    **{n: _OURS + n for n in ("stop", "seed")},
    "temperature": _GENERAL + "temp",
    "repeat_penalty": _GENERAL + "penalty_repeat",
    "repeat_last_n": _GENERAL + "penalty_last_n",
    "num_predict": _OURS + "max_tokens",
}
# These control memory use or device placement, or Ollama itself no longer reads them.
_UNUSED_PARAMETERS = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"),
    *("draft_num_predict", "prompt_cache", "use_mlock", "numa", "low_vram", "f16_kv", "num_gqa"),
    *("logits_all", "vocab_only", "penalize_newline", "tfs_z"),
    *("rope_frequency_base", "rope_frequency_scale"),
}
# llama.cpp would ignore these keys of Ollama's converter, and compute wrong positions.
_FORK_KEY = re.compile(r"\.rope\.(global|local|swa)\.")
_FORK = (
    "needs Ollama's own engine or its fork of llama.cpp. Use a standard GGUF of the model, such as "
    "one from the Hugging Face hub."
)


class OllamaModel(NamedTuple):
    """A model's files, and the metadata that its manifest adds."""

    shards: list[Path]
    projector: Path | None
    settings: dict[str, Any]


def find(source: str) -> OllamaModel:
    name = source[len(SCHEME) :]
    if not (parts := _NAME.fullmatch(name)):
        raise InvalidInputError(
            f"{checks.show(source)} is not an Ollama name. Write ollama://NAME:TAG, with a name "
            "that `ollama list` shows."
        )
    host, namespace, model, tag = parts.groups()
    hosts = _PUBLIC_HOSTS if not host or host.lower() in _PUBLIC_HOSTS else [host]
    if host and ":" in host:  # newer stores escape the colon before a port
        hosts = [host.replace(":", "%3A"), host]
    chosen = os.environ.get("OLLAMA_MODELS", "").strip()
    stores = [checks.path("OLLAMA_MODELS", store) for store in ([chosen] if chosen else _STORES)]
    rest = namespace or "library", model, tag or "latest"
    places = [(folder, each, *rest) for folder in ("manifests-v2", "manifests") for each in hosts]
    try:
        for store in stores:
            for place in places:
                if path := _in_any_case(store, place):
                    return _read(source, store, path)
    except Error:
        raise
    except PermissionError as error:
        raise ModelLoadError(
            f"{source} cannot be read: {error}. Give this user read access to Ollama's store, "
            "or name another in OLLAMA_MODELS."
        ) from None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelLoadError(
            f"{source} is damaged or incomplete in Ollama's store ({type(error).__name__}: "
            f"{error}). Run `ollama pull {name}`, or create it again."
        ) from None
    raise ModelLoadError(
        f"{source} is not in {' or '.join(map(str, stores))}, and llamabind never downloads from "
        f"Ollama. Run `ollama pull {name}`, or set OLLAMA_MODELS to the folder of the store."
    )


def _in_any_case(path: Path, parts: tuple[str, ...]) -> Path | None:
    for part in parts:
        names = os.listdir(path) if path.is_dir() else []
        if not (found := [name for name in names if name.lower() == part.lower()]):
            return None
        path /= part if part in found else min(found)
    return path if path.is_file() else None


def _blob(store: Path, layer: dict[str, Any]) -> Path:
    if not (digest := BLOB.fullmatch(layer["digest"])):
        raise ValueError(f"{checks.show(layer['digest'])} is not a SHA-256 digest")
    return store / "blobs" / f"sha256-{digest[1]}"


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_LAYER_BYTES:
        raise ValueError(f"{path.name} is over the limit of {MAX_LAYER_BYTES >> 20} MiB")
    return path.read_bytes().decode()


def _read(source: str, store: Path, path: Path) -> OllamaModel:
    manifest = json.loads(_text(path))
    if variants := manifest.get("manifests"):  # one for each of Ollama's runners
        variants = sorted(variants, key=lambda each: each.get("runner") != "llamacpp")
        paths = [_blob(store, each) for each in variants if each.get("runner") != "mlx"]
        if not (paths := [each for each in paths if each.is_file()]):
            raise ModelLoadError(f"{source} has no GGUF in the store, so it {_FORK}")
        manifest = json.loads(_text(paths[0]))
    layers = defaultdict[str, list[Path]](list)
    for layer in manifest["layers"] or ():
        if layer["mediaType"].startswith(_LAYER):
            layers[layer["mediaType"].removeprefix(_LAYER)].append(_blob(store, layer))
    if "model" not in layers:
        raise ModelLoadError(f"{source} is a safetensors or cloud model, so it {_FORK}")
    for kind in _APPLIED_LAYERS:
        if missing := [blob for blob in layers.get(kind, ()) if not blob.is_file()]:
            raise FileNotFoundError(f"its {kind} layer, {missing[0]}, is missing")

    settings, parameters = dict[str, Any](), dict[str, Any]()
    for blob in layers["params"]:
        parameters |= json.loads(_text(blob))
    refused = [f"the {kind} layer" for kind in layers.keys() - _APPLIED_LAYERS - _UNUSED_LAYERS]
    refused += [f"the parameter {n}" for n in parameters.keys() - _KEYS.keys() - _UNUSED_PARAMETERS]
    refused += ["a second projector"] * (len(layers["projector"]) > 1)
    if refused:
        adapters = "".join(f" Give {blob} in adapters=." for blob in layers["adapter"])
        raise ModelLoadError(
            f"{source} has {min(refused)}, which llamabind does not apply. Create the model "
            f"without it, or load the weights alone from {layers['model'][0]}.{adapters}"
        )
    if unused := sorted(parameters.keys() & _UNUSED_PARAMETERS | layers.keys() & _UNUSED_LAYERS):
        logging.getLogger("llamabind").info("Not applied from %s: %s", source, ", ".join(unused))
    for name, value in parameters.items():
        # For these two, a value below the minimum means no limit, or a random seed.
        least = {"num_predict": 1, "seed": 0}.get(name)
        if name in _KEYS and value is not None and (least is None or value >= least):
            settings[_KEYS[name]] = value
    for kind in ("system", "messages"):
        if layers[kind] and (text := _text(layers[kind][-1])):
            settings[_OURS + kind] = text if kind == "system" else json.loads(text) or []
    return OllamaModel(layers["model"], next(iter(layers["projector"]), None), settings)


@contextmanager
def explaining(header: Header) -> Iterator[None]:
    """Wrap the loading of a GGUF, to explain failures that Ollama's own tensors and keys may cause."""
    is_stored = BLOB.fullmatch(header.path.name)
    if is_stored and (key := next(filter(_FORK_KEY.search, header.metadata), None)):
        raise ModelLoadError(f"{header.path} has the key {checks.show(key)}, so it {_FORK}")
    try:
        yield
    except ModelLoadError as error:
        if is_stored:
            error.args = (f"{str(error).rstrip('.')}. If Ollama can run this file, it {_FORK}",)
        raise
