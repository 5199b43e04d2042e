"""tokenizer.json to GGUF's vocabulary. One that llama.cpp would split differently is refused."""

import re
from typing import Any

import gguf
from gguf import TokenType

from llamabind.files.converter.checkpoint import Checkpoint

_MAX_TOKENS = 2_000_000
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each sequence of splitting rules.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
    (_WORDS % r"\p{N}",): "qwen2",
}
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")


def add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    spec = checkpoint.json("tokenizer.json")
    if not spec:
        raise checkpoint.foreign("it has no tokenizer.json")
    tokens, types = listed_tokens(checkpoint, spec, size)
    model = spec["model"]
    if model.get("type", "BPE") != "BPE":
        raise checkpoint.foreign(f"its tokenizer is of type {model['type']}")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    _add_special_tokens(writer, checkpoint, spec, {token: i for i, token in enumerate(tokens)})
    if composes(spec):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    if model.get("byte_fallback"):
        # SentencePiece merges the pair whose result scores highest, so a rank serves as a score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        rules = rules_of(spec["normalizer"]) + rules_of(spec["pre_tokenizer"])
        prepends = (
            r["type"] == "Prepend" or r.get("prepend_scheme", "never") != "never" for r in rules
        )
        writer.add_add_space_prefix(any(prepends))
        for i, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[i] = TokenType.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter(checkpoint, spec))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)


def composes(spec: Any) -> bool:
    """Whether a tokenizer puts its text into NFC."""
    return any(rule["type"] == "NFC" for rule in rules_of(spec.get("normalizer")))


def endings(checkpoint: Checkpoint) -> list[int]:
    """The tokens at which transformers stops."""
    found: list[Any] = []
    for config in (checkpoint.json("generation_config.json"), checkpoint.config):
        listed = config.get("eos_token_id") if isinstance(config, dict) else None
        found += listed if isinstance(listed, list) else [listed]
    return list(dict.fromkeys(token for token in found if isinstance(token, int)))


def listed_tokens(
    checkpoint: Checkpoint, spec: Any, size: int
) -> tuple[list[str], list[TokenType]]:
    known = {i: (token, TokenType.NORMAL) for token, i in spec["model"]["vocab"].items()}
    extra = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder", {})
    for added in [{**token, "id": int(i)} for i, token in extra.items()] + spec["added_tokens"]:
        special = added["special"] or _LOOKS_SPECIAL.fullmatch(added["content"])
        known[added["id"]] = (
            added["content"],
            TokenType.CONTROL if special else TokenType.USER_DEFINED,
        )
    if not max(known) < size <= _MAX_TOKENS:
        raise checkpoint.unsupported(
            f"its tokenizer has {max(known) + 1} tokens and its model {size}"
        )
    rows = [known.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(size)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def rules_of(node: Any) -> list[Any]:
    """The steps of one stage of the tokenizer, with sequences flattened."""
    if not node or node["type"] != "Sequence":
        return [node] if node else []
    steps = node.get("pretokenizers") or node.get("normalizers") or node.get("processors") or []
    return [rule for step in steps for rule in rules_of(step)]


def splitter(checkpoint: Checkpoint, spec: Any) -> str:
    rules = rules_of(spec["pre_tokenizer"])
    key = tuple(
        rule["pattern"].get("Regex") if rule["type"] == "Split" else rule["type"]
        for rule in rules
        if rule.get("use_regex", True)
    )
    unusual = any(r.get("add_prefix_space") or not r.get("individual_digits", True) for r in rules)
    if (
        key not in _SPLITTERS
        or unusual
        or any(r["type"] != "NFC" for r in rules_of(spec["normalizer"]))
    ):
        raise checkpoint.foreign("its tokenizer splits text in a way that llamabind does not know")
    return _SPLITTERS[key]


def _add_special_tokens(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, spec: Any, ids: dict[str, int]
) -> None:
    config = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")
    special: dict[str, int] = {}
    for role in ("bos", "eos", "unk", "pad"):
        token = config.get(f"{role}_token")
        token = ids.get(token["content"] if isinstance(token, dict) else token)
        token = checkpoint.config.get(f"{role}_token_id") if token is None else token
        if isinstance(token, int) and 0 <= token < len(ids):
            special[role] = token
            getattr(writer, f"add_{role}_token_id")(token)

    # GGUF has keys for two more. llama.cpp knows the usual ones by their text besides.
    further = [t for t in endings(checkpoint) if t != special.get("eos") and 0 <= t < len(ids)]
    for add, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), further, strict=False
    ):
        add(token)

    # What the tokenizer puts around a text is in its post-processor.
    templates = [r["single"] for r in rules_of(spec["post_processor"]) if "single" in r]
    around = [ids.get(item.get("SpecialToken", {}).get("id")) for t in templates for item in t]
    for role, token in (("bos", around[:1]), ("eos", around[-1:])):
        added = role in special and (token == [special[role]] or config.get(f"add_{role}_token"))
        getattr(writer, f"add_add_{role}_token")(bool(added))

    template = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("chat_template.json").get("chat_template")
        or config.get("chat_template")
    )
    if template:
        writer.add_chat_template(template)
