"""An encoder's settings outside the network itself: pooling, length, prompts and labels.

Each setting that transformers or sentence-transformers would apply becomes a GGUF key, or is refused.
"""

import json
from typing import Any

import gguf

from llamabind.errors import ModelLoadError
from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.tokenizer_settings import EncoderTokenizer

_MODES = {
    "mean": "MEAN",
    "mean_tokens": "MEAN",
    "cls": "CLS",
    "cls_token": "CLS",
    "lasttoken": "LAST",
}
_OWN_FILES = {"modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"}
_MODULE_FILES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_NOT_APPLIED = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion"),
    *("config_args", "config_kwargs", "tokenizer_name_or_path"),
)
# Arguments of a model that say only how torch loads it.
_LOADING_ARGUMENTS = {"dtype", "torch_dtype", "attn_implementation", "trust_remote_code"}
_TEXT_OUTPUTS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits"}
# The settings that earlier versions of the converter wrote.
_SINCE_VERSION_3 = (
    *("lowercase", "prompt", "dimensions"),
    *("pools_without_prompt", "labels", "problem_type"),
)


def _is_bert(checkpoint: Checkpoint) -> bool:
    return "bert" in checkpoint.architecture.lower()


def _is_encoder(checkpoint: Checkpoint) -> bool:
    """Whether it is made to embed, rank or classify, whatever its architecture."""
    return bool(
        _is_bert(checkpoint)
        or labels(checkpoint)
        or checkpoint.config.get("is_causal") is False
        or not _OWN_FILES.isdisjoint(checkpoint.repository.files)
    )


def _not_applied(checkpoint: Checkpoint, key: str) -> ModelLoadError:
    return checkpoint.unsupported(f"it sets {key}, which llamabind does not apply")


def _modules(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    """The configuration of each module of sentence-transformers, by its class."""
    known = ["Transformer", "Pooling", "Normalize"]
    if checkpoint.architecture == "Gemma3TextModel":  # llama.cpp has dense layers for this alone
        known.append("Dense")
    modules = {}
    for module in checkpoint.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind not in known:
            raise checkpoint.unsupported(f"it has a {kind} module")
        modules[kind] = checkpoint.json(f"{module['path']}/config.json")
    for key in ("module_input_name", "module_output_name"):
        if modules.get("Normalize", {}).get(key) not in (None, "sentence_embedding"):
            raise _not_applied(checkpoint, f"the {key} of Normalize")
    return modules


def pooling(checkpoint: Checkpoint) -> gguf.PoolingType | None:
    config = _modules(checkpoint).get("Pooling")
    if config is None:
        return None
    flags = [key for key, on in config.items() if key.startswith("pooling_mode_") and on]
    stated = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
    modes = [stated] if isinstance(stated, str) else stated or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES:
        raise checkpoint.unsupported(f"its pooling_mode is {modes}")
    return gguf.PoolingType[_MODES[modes[0]]]


def labels(checkpoint: Checkpoint) -> list[str]:
    """A classifier's labels, in the order of its outputs."""
    if not checkpoint.architecture.endswith("ForSequenceClassification"):
        return []
    config = checkpoint.config
    named = config.get("id2label") or {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return [str(named[index]) for index in sorted(named, key=int)]


def _transformer_module(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options of sentence-transformers' first module."""
    files = (checkpoint.json(f"sentence_{name}_config.json") for name in _MODULE_FILES)
    module: dict[str, Any] = next(filter(None, files), {})
    refused = [key for key in _NOT_APPLIED if module.get(key)]
    for key in ("model_args", "model_kwargs"):
        refused += [f"{key}.{name}" for name in set(module.get(key) or ()) - _LOADING_ARGUMENTS]
    output = _TEXT_OUTPUTS.get(module.get("transformer_task", "feature-extraction"))
    plain = {"method": "forward", "method_output_name": output}
    modalities = module.get("modality_config") or {"text": plain}
    if not output:
        refused.append("transformer_task")
    elif "message" in modalities or modalities.get("text") != plain:  # as with a chat template
        refused.append("modality_config")
    if refused:
        raise _not_applied(checkpoint, refused[0])
    return module


def _tokenizer_arguments(module: dict[str, Any]) -> dict[str, Any]:
    return module.get("tokenizer_args") or module.get("processor_kwargs") or {}


def tokenizer_of(checkpoint: Checkpoint) -> EncoderTokenizer:
    return EncoderTokenizer(checkpoint, _tokenizer_arguments(_transformer_module(checkpoint)))


def _max_tokens(checkpoint: Checkpoint, module: dict[str, Any], tokenizer_limit: Any) -> int | None:
    """The checkpoint's limit on an input, if that is below the number of its positions."""
    limit = _tokenizer_arguments(module).get("model_max_length") or module.get("max_seq_length")
    limit = limit or tokenizer_limit
    positions = checkpoint.config.get("max_position_embeddings") or 1 << 30
    if checkpoint.architecture.startswith(("Roberta", "XLMRoberta", "Camembert")):
        positions -= checkpoint.config.get("pad_token_id", 1) + 1
    return int(limit) if limit and 0 < limit < positions else None


def _has_sigmoid(checkpoint: Checkpoint, model: dict[str, Any]) -> bool:
    """Whether a reranker asks for its logits to be turned into scores from 0 to 1."""
    config = checkpoint.config
    stated = (
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Identity"
    )
    name = str(stated).rpartition(".")[2]
    if name not in ("Identity", "Sigmoid"):
        raise _not_applied(checkpoint, f"activation_fn to {name}")
    return name == "Sigmoid"


def _own_settings(checkpoint: Checkpoint, tokenizer: EncoderTokenizer) -> dict[str, Any]:
    """The settings that affect the results but have no GGUF key in llama.cpp."""
    module, modules = _transformer_module(checkpoint), _modules(checkpoint)
    model, names = checkpoint.json("config_sentence_transformers.json"), labels(checkpoint)
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    default = model.get("default_prompt_name")
    if default not in (None, "query", "document", *prompts):
        raise checkpoint.unsupported(f"its default_prompt_name, {default}, is not in its prompts")
    if names and prompts.get(default):
        raise _not_applied(checkpoint, "default_prompt_name")
    # The cosine ignores a vector's length, so normalizing changes only the other measures.
    length_counts = model.get("similarity_fn_name") not in (None, "cosine")
    found = {
        "lowercase": bool(module.get("do_lower_case")),
        "max_tokens": _max_tokens(checkpoint, module, tokenizer.config.get("model_max_length")),
        "truncates_left": tokenizer.truncates_left,
        "prompt": prompts.get(default),
        "prompts": prompts and json.dumps(prompts),
        "dimensions": model.get("truncate_dim"),
        "pools_without_prompt": modules.get("Pooling", {}).get("include_prompt") is False,
        "unnormalized": length_counts and "Normalize" not in modules,
        "labels": names if len(names) > 1 else None,  # upstream's scripts sort them as text
        "problem_type": checkpoint.config.get("problem_type") if names else None,
        "sigmoid": len(names) == 1 and _has_sigmoid(checkpoint, model),
        **(tokenizer.own_settings() if _is_bert(checkpoint) else {}),
    }
    return {key: value for key, value in found.items() if value}


def _standard_keys(checkpoint: Checkpoint, tokenizer: EncoderTokenizer) -> dict[str, Any]:
    config = checkpoint.config
    if not _is_bert(checkpoint):
        return {"{arch}.attention.causal": False} if config.get("is_causal") is False else {}
    for key in ("is_decoder", "is_causal"):
        if config.get(key):
            raise _not_applied(checkpoint, key)
    return tokenizer.standard_keys()


def settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The GGUF keys for an encoder's configuration. A text generator has none."""
    if not _is_encoder(checkpoint):
        return {}
    tokenizer = tokenizer_of(checkpoint)
    own = {f"llamabind.{key}": value for key, value in _own_settings(checkpoint, tokenizer).items()}
    if (kind := pooling(checkpoint)) is not None and not labels(checkpoint):
        own["{arch}.pooling_type"] = int(kind)
    return _standard_keys(checkpoint, tokenizer) | own


def add_settings(writer: gguf.GGUFWriter, keys: dict[str, Any]) -> None:
    """Add these keys, and replace any that the writer already has."""
    for template, value in keys.items():
        key, kind = template.format(arch=writer.arch), gguf.GGUFValueType.get_type(value)
        writer.kv_data[0].pop(key, None)
        is_count = kind == gguf.GGUFValueType.INT32 and value >= 0  # llama.cpp's are unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)


def changed_since(checkpoint: Checkpoint, version: int) -> bool:
    """Whether that version of the converter left out an encoder's setting. Raises if one is unsupported."""
    if not _is_encoder(checkpoint):
        return False
    pooling(checkpoint)
    tokenizer = tokenizer_of(checkpoint)
    own, standard = _own_settings(checkpoint, tokenizer), _standard_keys(checkpoint, tokenizer)
    pooling_keys = _modules(checkpoint).get("Pooling", {})
    is_bert_pair_model = checkpoint.architecture == "BertForSequenceClassification"
    return bool(
        own.keys() - (_SINCE_VERSION_3 if version >= 3 else ())
        or standard.keys() & {"{arch}.attention.causal", "tokenizer.ggml.normalizer.nfc"}
        or tokenizer.overrides_its_file
        or (is_bert_pair_model and not tokenizer.gives_token_types)
        or {"pooling_mode", "pooling_mode_mean_tokens"} <= pooling_keys.keys()
    )
