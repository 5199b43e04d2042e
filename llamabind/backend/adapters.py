"""LoRA adapters: loaded with a model, and chosen for each context or request."""

import os
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from llamabind import checks
from llamabind.capi._library import lib
from llamabind.errors import InvalidInputError, ModelLoadError
from llamabind.files.header import Header, fingerprint, read_header
from llamabind.files.identity import Identity
from llamabind.files.incomplete_download import refuse_unfinished
from llamabind.files.source import Source, locate
from llamabind.runtime import native

AdapterChoice: TypeAlias = str | Mapping[str, float] | None
# Adapters by their content and not their name, with their scales: what a KV cache depends on.
Blend: TypeAlias = tuple[tuple[str, float], ...]


def find(sources: Mapping[str, Source] | None, progress: bool | None) -> dict[str, Header]:
    if not isinstance(sources, Mapping | None):
        raise checks.wrong_type("adapters", sources, "a dict of name to source")
    headers = {}
    for name, source in (sources or {}).items():
        checks.c_string("An adapter's name", name)
        header = headers[name] = read_header(locate(source, None, progress).path(progress))
        if (
            header.metadata.get("adapter.type") != "lora"
            or "adapter.alora.invocation_tokens" in header.metadata
        ):
            raise ModelLoadError(
                f"{header.path} is not a plain LoRA adapter. Make one with llama.cpp's convert_lora_to_gguf.py."
            )
        refuse_unfinished(header)
    return headers


def check_choice(choice: AdapterChoice, names: Collection[str]) -> dict[str, float]:
    scales = {choice: 1.0} if isinstance(choice, str) else {} if choice is None else choice
    if not isinstance(scales, Mapping):
        raise checks.wrong_type("adapter", choice, "a name, or a dict of name to scale")
    if scales and not names:
        raise InvalidInputError(
            "The model has no adapters. Load it with adapters={'name': source}."
        )
    return {
        checks.choice("adapter", name, names): checks.number(f"The scale of {name}", scales[name])
        for name in scales
    }


class Adapters:
    """A model's loaded adapters, which it frees itself."""

    def __init__(self, model: Any, headers: Mapping[str, Header]) -> None:
        self.ids: dict[str, str] = {}
        self.raw: dict[str, Any] = {}
        for name, header in headers.items():
            sampled = f"{fingerprint([header])}/{header.metadata.get('adapter.lora.alpha')}"
            self.ids[name] = f"{sampled}/{Identity([header]).digest}"
            raw = self.raw[self.ids[name]] = lib.lb_adapter_load(model, os.fsencode(header.path))
            if not raw:
                raise native.load_error(f"the adapter {header.path}")

    def resolve(self, saved: Blend) -> Blend:
        """A saved blend under today's ids. Earlier releases' ids lack the digest at the end."""
        ids = {key.rpartition("/")[0]: key for key in self.raw}
        return tuple(sorted((ids.get(key, key), scale) for key, scale in saved))

    def blend(self, choice: AdapterChoice) -> Blend:
        totals: dict[str, float] = {}
        for name, scale in check_choice(choice, self.ids).items():
            totals[self.ids[name]] = totals.get(self.ids[name], 0) + scale
        return tuple(sorted((key, scale) for key, scale in totals.items() if scale))
