"""Encoders' vocabularies: WordPiece, Unigram and RoBERTa's byte-level BPE."""

import base64

import gguf
from gguf import TokenType

from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.tokenizer import listed_tokens, merges_of, rules_of, splitter
from llamabind.files.converter.tokenizer_settings import EncoderTokenizer

_ROBERTA_ROLES = {"bos": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>"}


def add_encoder_vocabulary(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, tokenizer: EncoderTokenizer, size: int
) -> None:
    """Add only the tokens. `sentence_config.settings` provides the tokenizer's options."""
    if not tokenizer.kind:
        raise checkpoint.unknown("it has no tokenizer.json")
    spec = tokenizer.spec
    tokens, types = listed_tokens(checkpoint, spec | {"model": {"vocab": tokenizer.ids}}, size)
    if tokenizer.kind == "WordPiece":
        return _add_word_pieces(writer, tokenizer, tokens, types)
    if tokenizer.kind == "BPE":
        _add_byte_pairs(writer, checkpoint, tokenizer)
    elif tokenizer.kind == "Unigram":
        _add_unigrams(writer, tokenizer, size)
    else:
        raise checkpoint.unsupported(f"its tokenizer is of type {tokenizer.kind}")
    if not set(_ROBERTA_ROLES.values()) <= set(tokens) or tokenizer.separators != 2:
        raise checkpoint.unknown("its tokenizer does not add RoBERTa's special tokens")
    for role, token in _ROBERTA_ROLES.items():
        getattr(writer, f"add_{role}_token_id")(tokens.index(token))
    for role in ("bos", "eos", "sep"):
        writer.add_bool(f"tokenizer.ggml.add_{role}_token", True)
    writer.add_token_list(tokens)
    writer.add_token_types(types)


def _add_word_pieces(
    writer: gguf.GGUFWriter, tokenizer: EncoderTokenizer, tokens: list[str], types: list[TokenType]
) -> None:
    for role, token in tokenizer.roles.items():
        getattr(writer, f"add_{'bos' if role == 'cls' else role}_token_id")(tokens.index(token))
    for added in tokenizer.matched_tokens:
        if added["content"] in tokenizer.ids:  # it is still a piece of other words
            types[added["id"]] = TokenType.NORMAL
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the pieces that start a word, where BERT marks those that do not.
    marked = [
        token if kind == TokenType.CONTROL else token[2:] if token.startswith("##") else "▁" + token
        for token, kind in zip(tokens, types, strict=True)
    ]
    writer.add_token_list(marked)
    writer.add_token_types(types)


def _add_byte_pairs(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, tokenizer: EncoderTokenizer
) -> None:
    spec = tokenizer.spec
    # The prefix space has a key of its own.
    steps = [step | {"add_prefix_space": False} for step in rules_of(spec["pre_tokenizer"])]
    without_space = spec | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter(checkpoint, without_space))
    writer.add_token_merges([" ".join(pair) for pair in merges_of(spec)])


def _add_unigrams(writer: gguf.GGUFWriter, tokenizer: EncoderTokenizer, size: int) -> None:
    writer.add_tokenizer_model("t5")
    for rule in rules_of(tokenizer.spec["normalizer"]):
        if table := rule.get("precompiled_charsmap"):
            writer.add_precompiled_charsmap(base64.b64decode(table))
    scores = [float(score) for _, score in tokenizer.spec["model"]["vocab"]]
    writer.add_token_scores(scores + [-1e9] * (size - len(scores)))  # padding is never chosen
