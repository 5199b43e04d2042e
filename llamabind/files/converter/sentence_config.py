"""What a checkpoint's configuration says beyond the network: pooling, prompts and labels."""

from typing import Any

import gguf

from llamabind.files.converter.checkpoint import Checkpoint

_MODES = {
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
    "lasttoken": "LAST",
}
_NOT_APPLIED = ("processing_kwargs", "query_length", "document_length", "query_expansion")


def add_pooling(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    for module in checkpoint.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            config = checkpoint.json(f"{module['path']}/config.json")
            modes = [
                key.removeprefix("pooling_mode_")
                for key, on in config.items()
                if key.startswith("pooling_mode_") and on
            ]
            modes = modes or [config.get("pooling_mode")]
            if len(modes) > 1 or modes[0] not in _MODES:
                raise checkpoint.unsupported(f"it pools by {modes}")
            writer.add_pooling_type(gguf.PoolingType[_MODES[modes[0]]])
        elif kind not in ("Transformer", "Normalize"):
            raise checkpoint.unsupported(f"it has a {kind} module")


def labels(checkpoint: Checkpoint) -> list[str]:
    """A classifier's labels, in the order of its outputs."""
    if not checkpoint.architecture.endswith("ForSequenceClassification"):
        return []
    config = checkpoint.config
    named = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return [str(named[index]) for index in sorted(named, key=int)]


def settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What shapes an encoder's results and has no key in llama.cpp, as keys of our own."""
    module = checkpoint.json("sentence_bert_config.json")
    model = checkpoint.json("config_sentence_transformers.json")
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name"))
    names = labels(checkpoint)
    refused = [key for key in _NOT_APPLIED if module.get(key)]
    refused += ["default_prompt_name"] if prompt and names else []
    if refused:
        raise checkpoint.unsupported(f"it sets {refused[0]}, which llamabind does not apply")
    problem = checkpoint.config.get("problem_type") if names else None
    found = {
        "lowercase": bool(module.get("do_lower_case")),
        "prompt": prompt,
        "dimensions": model.get("truncate_dim"),
        "pools_without_prompt": any(
            checkpoint.json(f"{each['path']}/config.json").get("include_prompt") is False
            for each in checkpoint.json("modules.json")
            if each["type"].endswith(".Pooling")
        ),
        "labels": names if len(names) > 1 else None,  # upstream's scripts sort them as text
        "problem_type": problem,
    }
    return {f"llamabind.{key}": value for key, value in found.items() if value}


def add_settings(writer: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
