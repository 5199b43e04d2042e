"""How /api/tags, /api/ps and /api/show describe a model."""

import hashlib
import math
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Any

import llamabind as lb
from llamabind.protocols.engine_call import Json

_UNKNOWN_TIME = "1970-01-01T00:00:00Z"
_CENTURY = 100 * 365 * 86_400  # seconds


def listed(name: str, size: int, metadata: Mapping[str, Any]) -> Json:
    """Clients tell models apart by digest. We hash the name, since hashing the weights would be slow."""
    name = name if ":" in name else f"{name}:latest"
    digest = hashlib.sha256(name.encode()).hexdigest()
    about = {"size": size, "modified_at": _UNKNOWN_TIME, "details": _details(metadata)}
    return {"name": name, "model": name, "digest": digest, **about}


def expiry(seconds: float) -> Json:
    """Clients show a model with no expiry as stopping, and one with a distant expiry as staying forever."""
    when = datetime.now(timezone.utc) + timedelta(seconds=min(seconds, _CENTURY))
    return {"expires_at": when.isoformat()}


def shown(info: "lb.ModelInfo", max_length: int | None) -> Json:
    family, details = info.architecture, _details(info.metadata)
    facts = {
        key: value
        for key, value in info.metadata.items()
        if key.startswith(("general.", f"{family}."))
        and (isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)))
    }
    if max_length:  # clients size their prompts by it
        facts[f"{family}.context_length"] = max_length
    facts["general.parameter_count"] = count = info.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
    details |= {"parameter_size": size, "quantization_level": info.quantization}
    return {"modified_at": _UNKNOWN_TIME, "details": details, "model_info": facts}


def has_raw_vectors(metadata: Mapping[str, Any]) -> bool:
    """Whether Ollama's older route leaves this model's vectors unnormalized."""
    family = str(metadata.get("general.architecture"))
    if family == "bert" and metadata.get("tokenizer.ggml.model") != "bert":
        return True
    return not metadata.get(f"{family}.normalize_embeddings", not family.startswith("nomic-bert"))


def _details(metadata: Mapping[str, Any]) -> Json:
    family = str(metadata.get("general.architecture", ""))
    blank = dict.fromkeys(("parent_model", "parameter_size", "quantization_level"), "")
    return {"format": "gguf", "family": family, "families": [family] if family else [], **blank}
