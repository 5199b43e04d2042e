"""Encoders' vocabularies: WordPiece, Unigram and RoBERTa's byte-level BPE."""

import base64
from typing import Any

import gguf
from gguf import TokenType

from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.tokenizer import listed_tokens, rules_of, splitter

_BERT_ROLES = {"bos": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_ROBERTA_ROLES = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>"}


def add_encoder_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    spec = checkpoint.json("tokenizer.json") or _from_word_list(checkpoint)
    model = spec["model"]  # older files do not state its type
    if "merges" in model:
        _add_byte_pairs(writer, checkpoint, spec, size)
    elif isinstance(model["vocab"], list):
        _add_unigrams(writer, checkpoint, spec, size)
    else:
        _add_word_pieces(writer, checkpoint, spec, size)


def marks_second_text(checkpoint: Checkpoint) -> bool:
    """Whether the second text of a pair has a token type of its own, as in BERT."""
    return not checkpoint.architecture.startswith("DistilBert") and _separators(checkpoint) != 2


def _separators(checkpoint: Checkpoint) -> int | None:
    """How many tokens stand between the texts of a pair."""
    for rule in rules_of(checkpoint.json("tokenizer.json").get("post_processor")):
        if "pair" in rule:
            return sum("SpecialToken" in item for item in rule["pair"]) - 2
        if "sep" in rule:
            return 2 if rule["type"] == "RobertaProcessing" else 1
    return None


def _from_word_list(checkpoint: Checkpoint) -> Any:
    """What tokenizer.json would hold, for a checkpoint from before that file."""
    words, config = checkpoint.text("vocab.txt"), checkpoint.json("tokenizer_config.json")
    is_plain = (
        config.get("tokenizer_class", "BertTokenizer").startswith(("BertTokenizer", "DistilBert"))
        and config.get("tokenize_chinese_chars", True)
        and not checkpoint.json("added_tokens.json")
    )
    if not words or not is_plain:
        raise checkpoint.foreign("it has no tokenizer.json")
    ids = {word.removesuffix("\r"): i for i, word in enumerate(words.rstrip("\n").split("\n"))}
    normalizer = {
        "type": "BertNormalizer",
        "lowercase": config.get("do_lower_case", True),
        "strip_accents": config.get("strip_accents"),
    }
    special = [{"id": ids[text], "content": text, "special": True} for text in _BERT_ROLES.values()]
    return {"model": {"vocab": ids}, "normalizer": normalizer, "added_tokens": special}


def _add_word_pieces(writer: gguf.GGUFWriter, checkpoint: Checkpoint, spec: Any, size: int) -> None:
    normalizer = spec.get("normalizer") or {}
    if (
        normalizer.get("type") != "BertNormalizer"
        or spec["model"].get("type", "WordPiece") != "WordPiece"
    ):
        raise checkpoint.foreign("it has no tokenizer.json of BERT's WordPiece kind")
    tokens, types = listed_tokens(checkpoint, spec, size)
    for role, token in _BERT_ROLES.items():
        getattr(writer, f"add_{role}_token_id")(tokens.index(token))
    lowercase, strip = normalizer["lowercase"], normalizer["strip_accents"]
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", lowercase if strip is None else strip
    )
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the pieces that start a word, where BERT marks those that do not.
    marked = [
        token if kind == TokenType.CONTROL else token[2:] if token.startswith("##") else "▁" + token
        for token, kind in zip(tokens, types, strict=True)
    ]
    writer.add_token_list(marked)
    writer.add_token_types(types)


def _add_byte_pairs(writer: gguf.GGUFWriter, checkpoint: Checkpoint, spec: Any, size: int) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter(checkpoint, spec))
    merges = spec["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    _add_roberta_tokens(writer, checkpoint, spec, size)


def _add_unigrams(writer: gguf.GGUFWriter, checkpoint: Checkpoint, spec: Any, size: int) -> None:
    model = spec["model"]
    rules = {r["type"]: r for r in rules_of(spec["normalizer"]) + rules_of(spec["pre_tokenizer"])}
    replaced = rules.get("Replace", {}).get("pattern")
    spaces = rules.get("Metaspace")
    if (
        rules.keys() - {"Precompiled", "Strip", "Replace", "WhitespaceSplit", "Metaspace"}
        or replaced not in (None, {"Regex": " {2,}"})
        or not (replaced or "WhitespaceSplit" in rules)
        or not spaces
        or spaces.get("add_prefix_space") is False
        or spaces.get("prepend_scheme") == "never"
        or model.get("byte_fallback")
    ):
        raise checkpoint.foreign("its tokenizer splits text in a way that llamabind does not know")
    writer.add_tokenizer_model("t5")
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    if table := rules.get("Precompiled", {}).get("precompiled_charsmap"):
        writer.add_precompiled_charsmap(base64.b64decode(table))
    ids = {piece: i for i, (piece, _) in enumerate(model["vocab"])}
    _add_roberta_tokens(writer, checkpoint, spec | {"model": {"vocab": ids}}, size)
    scores = [float(score) for _, score in model["vocab"]]
    writer.add_token_scores(scores + [-1e9] * (size - len(scores)))  # padding is never chosen


def _add_roberta_tokens(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, spec: Any, size: int
) -> None:
    tokens, types = listed_tokens(checkpoint, spec, size)
    if not set(_ROBERTA_ROLES.values()) <= set(tokens) or _separators(checkpoint) != 2:
        raise checkpoint.foreign("its tokenizer does not frame texts as RoBERTa's does")
    for role, token in _ROBERTA_ROLES.items():
        getattr(writer, f"add_{role}_token_id")(tokens.index(token))
    for role in ("bos", "eos", "sep"):
        writer.add_bool(f"tokenizer.ggml.add_{role}_token", True)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
