"""Converts tokenizer.json to a GGUF vocabulary, and refuses one that llama.cpp would apply differently."""

import itertools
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
        raise checkpoint.unknown("it has no tokenizer.json")
    tokens, types = listed_tokens(checkpoint, spec, size)
    model = spec["model"]
    if model.get("type", "BPE") != "BPE":
        raise checkpoint.unknown(f"its tokenizer is of type {model['type']}")
    _refuse_unapplied(checkpoint, spec)
    merges = merges_of(spec)
    _add_special_tokens(writer, checkpoint, spec, {token: i for i, token in enumerate(tokens)})
    if composes(spec):
        writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
    if model.get("byte_fallback"):
        # SentencePiece merges the pair whose result scores highest, so a rank serves as a score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(_adds_space(checkpoint, spec))
        if scheme := _prepend_scheme(checkpoint, spec):
            writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", scheme)
        for i, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[i] = TokenType.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_merging_splitter(checkpoint, spec))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)


def changed_in_version_4(checkpoint: Checkpoint) -> bool:
    """Whether version 3 of the converter wrote a different tokenizer. Raises if it is now unsupported."""
    spec = checkpoint.json("tokenizer.json")
    if not spec or spec["model"].get("type", "BPE") != "BPE":
        return False  # llama.cpp's scripts converted it
    _refuse_unapplied(checkpoint, spec)
    ids = _ids(spec)
    named = _named_tokens(checkpoint, ids)
    if any(named.get(role) != token for role, token in _around(checkpoint, spec, ids).items()):
        return True
    if spec["model"].get("byte_fallback"):
        rules = text_rules(spec)
        said = (
            r["type"] == "Prepend" or r.get("prepend_scheme", "never") != "never" for r in rules
        )
        return _adds_space(checkpoint, spec) != any(said) or bool(_prepend_scheme(checkpoint, spec))
    return _merging_splitter(checkpoint, spec) != splitter(checkpoint, spec)


def _refuse_unapplied(checkpoint: Checkpoint, spec: Any) -> None:
    """Refuse the settings that llama.cpp has no key for."""
    model, config = spec["model"], checkpoint.json("tokenizer_config.json")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise checkpoint.unsupported(f"its tokenizer sets {key}")
    for token in [*spec["added_tokens"], *config.get("added_tokens_decoder", {}).values()]:
        for key in ("lstrip", "rstrip", "single_word"):
            if token.get(key):
                raise checkpoint.unsupported(f"its token {token['content']} sets {key}")
    if config.get("split_special_tokens"):
        raise checkpoint.unsupported("its tokenizer sets split_special_tokens")
    if not model.get("byte_fallback"):
        if config.get("add_prefix_space"):
            raise checkpoint.unsupported("its tokenizer sets add_prefix_space")
        return
    if model.get("ignore_merges"):
        raise checkpoint.unsupported("its tokenizer sets ignore_merges")
    for rule in text_rules(spec):
        known = {
            "NFC": True,
            "Prepend": rule.get("prepend") == "▁",
            "Replace": (rule.get("pattern"), rule.get("content")) == ({"String": " "}, "▁"),
            "Metaspace": rule.get("replacement") == "▁" and not rule.get("split"),
        }
        if not known.get(rule["type"]):
            raise checkpoint.unsupported(f"its tokenizer has the step {rule}")


def text_rules(spec: Any) -> list[Any]:
    return rules_of(spec["normalizer"]) + rules_of(spec["pre_tokenizer"])


def _overrides(checkpoint: Checkpoint) -> Any:
    """Only transformers' class for Llama lets tokenizer_config.json override tokenizer.json."""
    config = checkpoint.json("tokenizer_config.json")
    return config if str(config.get("tokenizer_class", "Llama")).startswith("Llama") else {}


def _prepend_scheme(checkpoint: Checkpoint, spec: Any) -> str | None:
    """Where a Metaspace step adds its space. None if the tokenizer adds it as llama.cpp does."""
    if not _adds_space(checkpoint, spec):
        return None
    if _overrides(checkpoint).get("legacy") is False:
        return "first"
    for rule in text_rules(spec):
        if rule["type"] == "Metaspace":
            return "always" if rule.get("prepend_scheme", "always") == "always" else "first"
    return None


def _adds_space(checkpoint: Checkpoint, spec: Any) -> bool:
    """Whether a SentencePiece tokenizer puts a space before a text."""
    if (override := _overrides(checkpoint).get("add_prefix_space")) is not None:
        return bool(override)
    return any(
        rule["type"] == "Prepend"
        or (
            rule["type"] == "Metaspace"
            and rule.get("add_prefix_space", True)
            and rule.get("prepend_scheme") != "never"
        )
        for rule in text_rules(spec)
    )


def merges_of(spec: Any) -> list[list[str]]:
    return [m.split(" ") if isinstance(m, str) else m for m in spec["model"]["merges"]]


def _merging_splitter(checkpoint: Checkpoint, spec: Any) -> str:
    """llama.cpp's name for the splitting rules also decides `ignore_merges`."""
    name = splitter(checkpoint, spec)
    agrees = bool(spec["model"].get("ignore_merges")) == (name == "llama-bpe")
    if agrees or _merges_reach_every_token(spec):
        return name
    if name == "llama-bpe":
        return "smaug-bpe"  # the same rules, without ignore_merges
    raise checkpoint.unsupported("its tokenizer sets ignore_merges")


def _merges_reach_every_token(spec: Any) -> bool:
    """Whether merging can produce every token, in which case `ignore_merges` makes no difference."""
    ranks = {tuple(pair): rank for rank, pair in enumerate(merges_of(spec))}
    for token in spec["model"]["vocab"].keys() - {t["content"] for t in spec["added_tokens"]}:
        parts = list(token)
        while len(parts) > 1:
            pairs = enumerate(itertools.pairwise(parts))
            known = [(ranks[pair], i) for i, pair in pairs if pair in ranks]
            if not known:
                return False
            _, i = min(known)
            parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return True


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
            f"its tokenizer has {max(known) + 1} tokens, but its vocab_size is {size}"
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
    # Both of these keep each match as a word of its own.
    unusual |= any(
        (r["behavior"], r.get("invert")) != ("Removed", True) and r["behavior"] != "Isolated"
        for r in rules
        if r["type"] == "Split"
    )
    if (
        key not in _SPLITTERS
        or unusual
        or any(r["type"] != "NFC" for r in rules_of(spec["normalizer"]))
    ):
        raise checkpoint.unknown("its tokenizer splits text in a way that llamabind does not know")
    return _SPLITTERS[key]


def further_endings(checkpoint: Checkpoint) -> list[int]:
    """The end tokens other than the tokenizer's EOS."""
    tokens = [token for token in endings(checkpoint) if token >= 0]
    spec = checkpoint.json("tokenizer.json") if tokens else None
    eos = _named_tokens(checkpoint, _ids(spec) if spec else {}).get("eos")
    return [token for token in tokens if token != eos]


def _ids(spec: Any) -> dict[str, int]:
    return dict(spec["model"]["vocab"]) | {t["content"]: t["id"] for t in spec["added_tokens"]}


def _config(checkpoint: Checkpoint) -> Any:
    return checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")


def _named_tokens(checkpoint: Checkpoint, ids: dict[str, int]) -> dict[str, int]:
    config, named = _config(checkpoint), {}
    for role in ("bos", "eos", "unk", "pad"):
        token = config.get(f"{role}_token")
        token = ids.get(token["content"] if isinstance(token, dict) else token)
        token = checkpoint.config.get(f"{role}_token_id") if token is None else token
        if isinstance(token, int) and token >= 0:
            named[role] = token
    return named


def _around(checkpoint: Checkpoint, spec: Any, ids: dict[str, int]) -> dict[str, int]:
    """The tokens that the post-processor puts before and after a text, as "bos" and "eos"."""
    sides: dict[str, list[int]] = {"bos": [], "eos": []}
    for rule in rules_of(spec["post_processor"]):
        if rule["type"] not in ("TemplateProcessing", "ByteLevel"):
            raise checkpoint.unsupported(f"its tokenizer's post_processor is {rule['type']}")
        role = "bos"
        for item in rule.get("single", ()):
            if "Sequence" in item:
                role = "eos"
                continue
            name = item["SpecialToken"]["id"]
            sides[role] += rule.get("special_tokens", {}).get(name, {}).get("ids") or [ids[name]]
    if max(map(len, sides.values())) > 1:
        raise checkpoint.unsupported("its tokenizer's post_processor adds several tokens in a row")
    return {role: tokens[0] for role, tokens in sides.items() if tokens}


def _add_special_tokens(
    writer: gguf.GGUFWriter, checkpoint: Checkpoint, spec: Any, ids: dict[str, int]
) -> None:
    config, around = _config(checkpoint), _around(checkpoint, spec, ids)
    named = _named_tokens(checkpoint, ids)
    # llama.cpp can put only its BOS and EOS around a text.
    special = {role: token for role, token in (named | around).items() if token < len(ids)}
    for role, token in special.items():
        getattr(writer, f"add_{role}_token_id")(token)
    for role in ("bos", "eos"):
        added = role in special and (role in around or config.get(f"add_{role}_token"))
        getattr(writer, f"add_add_{role}_token")(bool(added))

    # GGUF has keys for two more end tokens. We read any others from llamabind.end_tokens.
    listed = dict.fromkeys([named.get("eos", -1), *endings(checkpoint)])
    further = [t for t in listed if t != special.get("eos") and 0 <= t < len(ids)]
    for add, token in zip(
        (writer.add_eot_token_id, writer.add_eom_token_id), further, strict=False
    ):
        add(token)

    template = (
        checkpoint.text("chat_template.jinja")
        or checkpoint.json("chat_template.json").get("chat_template")
        or config.get("chat_template")
    )
    if template:
        writer.add_chat_template(template)
