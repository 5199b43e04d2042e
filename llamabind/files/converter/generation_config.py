"""A checkpoint's generation settings, as GGUF keys. A setting that we cannot apply is an error."""

from typing import Any

from llamabind import checks
from llamabind.files.converter import tokenizer
from llamabind.files.converter.checkpoint import Checkpoint

_GENERAL, _OURS = "general.sampling.", "llamabind.generation."
_END_TOKENS = "llamabind.end_tokens"
# The settings that versions 1 to 3 of the converter already wrote.
_SINCE_VERSION_1 = {
    "temperature": (_GENERAL + "temp", float),
    "top_k": (_GENERAL + "top_k", int),
    "top_p": (_GENERAL + "top_p", float),
    "min_p": (_GENERAL + "min_p", float),
    "repetition_penalty": (_GENERAL + "penalty_repeat", float),
}
# transformers' names, then vLLM's, then those that llama.cpp's converter reads.
_KEYS: dict[str, tuple[str, type]] = {
    **_SINCE_VERSION_1,
    "typical_p": (_OURS + "typical_p", float),
    "max_new_tokens": (_OURS + "max_tokens", int),
    "min_new_tokens": (_OURS + "min_tokens", int),
    "max_length": (_OURS + "max_length", int),
    **{name: (_OURS + name, float) for name in ("frequency_penalty", "presence_penalty")},
    **{name: (_GENERAL + name, int) for name in ("mirostat", "penalty_last_n")},
    **{name: (_GENERAL + name, float) for name in ("mirostat_tau", "mirostat_eta")},
    **{name: (_GENERAL + name, float) for name in ("xtc_probability", "xtc_threshold")},
    "penalty_repeat": (_GENERAL + "penalty_repeat", float),
    "sequence": (_GENERAL + "sequence", str),
}
# These values mean "not set". Older releases of transformers saved its default max_length of 20.
_NEUTRAL = {"typical_p": 1, "min_new_tokens": 0, "max_length": 20}
_NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0}
# Each of these changes what transformers generates, unless it is empty, zero or the value here.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "min_length"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "sequence_bias")),
    **dict.fromkeys(("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "dola_layers")),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "constraints", "token_healing")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time")),
}
_FORCED = ("forced_bos_token_id", "forced_eos_token_id")  # for these, 0 is a token id and not "off"
# transformers applies the temperature before its cutoffs, and llama.cpp by default after them.
_TRANSFORMERS_ORDER = "penalties;dry;temperature;top_n_sigma;top_k;top_p;min_p;typ_p;xtc"
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The GGUF keys that make the model generate as it does in transformers."""
    file, config = _source(checkpoint)
    refused = [k for k, off in _NOT_APPLIED.items() if config.get(k) and config[k] != off]
    refused += [key for key in _FORCED if key in config]
    banned = config.get("bad_words_ids", [])
    refused += ["bad_words_ids"] if any(len(word) != 1 for word in banned) else []
    if refused:
        raise checkpoint.unsupported(
            f"its {file} sets {refused[0]}, which llamabind does not apply. To run it without "
            "that setting, remove the key from a copy of the checkpoint"
        )
    keys = {
        key: _checked(name, config[name], kind)
        for name, (key, kind) in _KEYS.items()
        if name in config and config[name] != _NEUTRAL.get(name)
    }
    text_config = checkpoint.config.get("text_config") or checkpoint.config
    length = text_config.get("max_position_embeddings") or 1 << 20
    if keys.get(_OURS + "max_length", 0) >= length:
        del keys[_OURS + "max_length"]

    if config.get("do_sample") is False:
        keys[_GENERAL + "temp"] = 0.0
    elif config.get("do_sample"):
        keys.setdefault(_GENERAL + "temp", 1.0)
    if config.get("top_p", 1) < 1 or config.get("min_p") or config.get("typical_p", 1) < 1:
        keys.setdefault(_GENERAL + "sequence", _TRANSFORMERS_ORDER)
    if config.get("repetition_penalty", 1) != 1:  # it covers the whole prompt and answer
        keys.setdefault(_GENERAL + "penalty_last_n", min(length, 1 << 20))

    stops, endings = config.get("stop_strings"), tokenizer.endings(checkpoint) if file else []
    # transformers leaves an end token out of the bad words.
    suppressed = [*config.get("suppress_tokens", []), *(t for [t] in banned if t not in endings)]
    lists = {
        _OURS + "stop": [stops] if isinstance(stops, str) else stops,
        "tokenizer.ggml.suppress_tokens": sorted(set(checks.tokens(suppressed))),
        _END_TOKENS: tokenizer.further_endings(checkpoint) if endings else [],
    }
    return keys | {key: value for key, value in lists.items() if value}


def _source(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The file that transformers takes generation settings from, and those that it sets."""
    file, files = "generation_config.json", checkpoint.repository.files
    if "modules.json" in files or checkpoint.architecture.endswith("Classification"):
        return "", {}  # an embedding model or a classifier
    if file in files:
        config = checkpoint.json(file)
    elif checkpoint.architecture.endswith(_GENERATORS):
        file, config = "config.json", checkpoint.config
    else:
        return "", {}
    return file, {key: value for key, value in config.items() if value is not None}


def _checked(name: str, value: Any, kind: type) -> Any:
    if kind is str:
        return checks.c_string(name, value).decode()
    if kind is int:
        return checks.integer(name, checks.whole(value), -1)
    return checks.number(name, value)


def changed_since(checkpoint: Checkpoint, version: int) -> bool:
    """Whether that version of the converter left out a generation setting. Raises if one is unsupported."""
    from llamabind.files.converter import llama, smolvlm

    if version < 2 and (
        len(tokenizer.endings(checkpoint)) > 1
        or tokenizer.composes(checkpoint.json("tokenizer.json"))
    ):
        return True
    if version > 3:
        return False
    generation = checkpoint.json("generation_config.json")
    written = {key: generation.get(name) for name, (key, _) in _SINCE_VERSION_1.items()}
    is_ours = checkpoint.architecture in (*llama.ARCHITECTURES, *smolvlm.ARCHITECTURES)
    keys = settings(checkpoint)
    further = keys.pop(_END_TOKENS, [])
    return (
        any(value != written.get(key) for key, value in keys.items())
        or len(further) > (2 if is_ours else 0)
        or (is_ours and tokenizer.changed_in_version_4(checkpoint))
    )
