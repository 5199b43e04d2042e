"""The tokenizer that transformers builds from an encoder's files, and the GGUF keys that describe it.

tokenizer.json alone is not enough: a class such as BertTokenizer takes only the vocabulary from it,
and its options from tokenizer_config.json.
"""

import json
from typing import Any

from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.converter.tokenizer import composes, rules_of, text_rules

_BERT_CLASSES = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "MPNet")
_BERT_ROLES = {role: f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
_ROBERTA_TOKENS = ("<s>", "</s>", "<unk>", "<pad>", "<mask>")
_WORD_PIECE_OPTIONS = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_CLASS_OF_MODEL_TYPE = {
    "bert": "Bert",
    "distilbert": "DistilBert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "camembert": "Camembert",
}


class EncoderTokenizer:
    """`spec` has the form of tokenizer.json, and is empty if there is no file that we can read.

    `overrides` are the tokenizer's arguments from sentence-transformers' configuration.
    """

    def __init__(self, checkpoint: Checkpoint, overrides: dict[str, Any]) -> None:
        self._checkpoint = checkpoint
        config = checkpoint.json("tokenizer_config.json")
        if "added_tokens_decoder" not in config:
            config |= checkpoint.json("special_tokens_map.json")
        self.config: dict[str, Any] = config | overrides
        stated = config.get("tokenizer_class") or checkpoint.config.get("tokenizer_class") or ""
        self._class = stated.removesuffix("Fast").removesuffix("Tokenizer") or (
            _CLASS_OF_MODEL_TYPE.get(checkpoint.config.get("model_type", ""))
        )
        self.roles = {
            role: _content(self.config.get(f"{role}_token") or default)
            for role, default in _BERT_ROLES.items()
        }
        self._stored = checkpoint.json("tokenizer.json")
        self.spec: dict[str, Any] = dict(self._stored or self._word_list())
        model = self.spec.get("model", {})  # older files do not state its type
        is_unigram = isinstance(model.get("vocab"), list)
        self.kind = model.get("type") or (
            "BPE" if "merges" in model else "Unigram" if is_unigram else model and "WordPiece"
        )
        pieces = model.get("vocab", {})
        self.ids = {piece: i for i, (piece, _) in enumerate(pieces)} if is_unigram else pieces
        self.spec |= self._set_by_class()
        self.spec["added_tokens"] = self._added_tokens()

    def _word_list(self) -> dict[str, Any]:
        """The vocabulary of a checkpoint from before tokenizer.json."""
        words = self._checkpoint.text("vocab.txt")
        if not words:
            return {}
        if self._class and self._class not in _BERT_CLASSES:
            raise self._checkpoint.unsupported(f"its tokenizer_class is {self._class}Tokenizer")
        self._class = self._class or "Bert"
        lines = words.rstrip("\n").split("\n")
        return {"model": {"vocab": {word.removesuffix("\r"): i for i, word in enumerate(lines)}}}

    def _set_by_class(self) -> dict[str, Any]:
        """The parts of tokenizer.json that the tokenizer's class replaces."""
        config = self.config
        if self.kind == "WordPiece" and self._class in _BERT_CLASSES:
            normalizer = {
                "type": "BertNormalizer",
                "lowercase": config.get("do_lower_case", True),
                "strip_accents": config.get("strip_accents"),
                "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            }
            cls, sep = [self.roles["cls"]], [self.roles["sep"]]
            return {
                "model": {"vocab": self.ids},
                "normalizer": normalizer,
                "pre_tokenizer": {"type": "BertPreTokenizer"},
                "post_processor": {"type": "BertProcessing", "cls": cls, "sep": sep},
            }
        if self.kind == "BPE" and self._class == "Roberta":
            adds = config.get("add_prefix_space", False)
            return {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": adds}}
        if self.kind == "Unigram" and self._class in ("XLMRoberta", "Camembert"):
            spaces = {"type": "Metaspace", "add_prefix_space": config.get("add_prefix_space", True)}
            steps = [{"type": "WhitespaceSplit"}, spaces]
            return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
        return {}

    def _added_tokens(self) -> list[dict[str, Any]]:
        config = self.config
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
        extra = extra.values() if isinstance(extra, dict) else extra
        special = [*map(_content, extra), *self.roles.values()]
        listed = {text: self.ids[text] for text in special if text in self.ids}
        listed |= self._checkpoint.json("added_tokens.json")
        tokens = {i: {"content": text, "special": text in special} for text, i in listed.items()}
        tokens |= {token["id"]: token for token in self.spec.get("added_tokens", [])}
        tokens |= {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
        return [{"special": False} | token | {"id": i} for i, token in sorted(tokens.items())]

    @property
    def matched_tokens(self) -> list[dict[str, Any]]:
        """The added tokens that are matched in user text. Control tokens such as [SEP] stay plain text."""
        named = [self.config.get(f"{role}_token") for role in ("bos", "eos")]
        framing = {*self.roles.values(), *_ROBERTA_TOKENS, *map(_content, named)}
        splits_special = self.config.get("split_special_tokens")
        return [
            {
                "id": token["id"],
                "content": token["content"],
                "normalized": token.get("normalized", not token["special"]),
                **{flag: bool(token.get(flag)) for flag in ("single_word", "lstrip", "rstrip")},
            }
            for token in self.spec["added_tokens"]
            if token["content"] not in framing and not (token["special"] and splits_special)
        ]

    @property
    def separators(self) -> int | None:
        """How many tokens stand between the texts of a pair."""
        for rule in rules_of(self.spec.get("post_processor")):
            if "pair" in rule:
                return sum("SpecialToken" in item for item in rule["pair"]) - 2
            if "sep" in rule:
                return 2 if rule["type"] == "RobertaProcessing" else 1
        return None

    @property
    def gives_token_types(self) -> bool:
        """Whether the second text of a pair gets a token type of its own."""
        default = ["token_type_ids"] if self._class in _BERT_CLASSES else []
        return self.separators != 2 and "token_type_ids" in self.config.get(
            "model_input_names", default
        )

    @property
    def truncates_left(self) -> bool:
        stored = (self.spec.get("truncation") or {}).get("direction", "right")
        return str(self.config.get("truncation_side", stored)).lower() == "left"

    @property
    def overrides_its_file(self) -> bool:
        """Whether the configuration changes the case, accents or special tokens of tokenizer.json."""
        if self.kind != "WordPiece":
            return False
        stored = self._stored.get("normalizer") or self.spec["normalizer"]
        return self.roles != _BERT_ROLES or _casing(stored) != _casing(self.spec["normalizer"])

    def standard_keys(self) -> dict[str, Any]:
        """The options that llama.cpp has keys for. An option that we cannot apply is refused."""
        if self.kind == "WordPiece":
            self._check_word_pieces()
            lowercase, strip_accents = _casing(self.spec["normalizer"])
            keys = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": strip_accents}
        elif self.kind == "Unigram":
            self._check_unigrams()
            keys = {"add_space_prefix": True, "remove_extra_whitespaces": True}
        else:
            keys = {"normalizer.nfc": True} if composes(self.spec) else {}
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}

    def own_settings(self) -> dict[str, Any]:
        """The options that llama.cpp has no keys for."""
        added = self.matched_tokens
        if self.kind != "WordPiece" and any(token["single_word"] for token in added):
            raise self._refusal("single_word for an added token")
        normalizer = self.spec.get("normalizer") or {}
        steps = rules_of(self.spec.get("pre_tokenizer")) if self.kind == "BPE" else []
        return {
            "added_tokens": added and json.dumps(added),
            "joins_chinese_chars": normalizer.get("handle_chinese_chars") is False,
            "add_prefix_space": any(step.get("add_prefix_space") for step in steps),
            **(self._unigram_spaces() if self.kind == "Unigram" else {}),
        }

    def _unigram_spaces(self) -> dict[str, bool]:
        """llama.cpp drops a text's last space, and knows other white space only from Precompiled."""
        rules = text_rules(self.spec)
        kinds = {rule["type"] for rule in rules}
        splits = "WhitespaceSplit" in kinds
        return {
            "splits_at_any_space": splits and "Precompiled" not in kinds,
            "keeps_last_space": not splits and not any(rule.get("strip_right") for rule in rules),
        }

    def _refusal(self, setting: str) -> Exception:
        # Not a UnknownToConverterError, since llama.cpp's scripts would convert it and ignore the setting.
        return self._checkpoint.unsupported(
            f"its tokenizer sets {setting}, which llamabind does not apply"
        )

    def _check_word_pieces(self) -> None:
        spec = self.spec
        for stage, kind in (
            ("normalizer", "BertNormalizer"),
            ("pre_tokenizer", "BertPreTokenizer"),
        ):
            if (found := (spec.get(stage) or {}).get("type")) != kind:
                raise self._refusal(f"{stage} to {found}")
        options = spec["normalizer"] | spec["model"]
        usual = _WORD_PIECE_OPTIONS | {"clean_text": True, "unk_token": self.roles["unk"]}
        for key, value in usual.items():
            if options.get(key, value) != value:
                raise self._refusal(f"{key} to {options[key]!r}")
        if (frame := self._frame()) != [self.roles["cls"], None, self.roles["sep"]]:
            raise self._refusal(f"post_processor to add {[token for token in frame if token]}")

    def _frame(self) -> list[str | None]:
        """The special tokens around a single text, with None in the text's place."""
        for rule in rules_of(self.spec.get("post_processor")):
            if "single" in rule:
                return [item.get("SpecialToken", {}).get("id") for item in rule["single"]]
            if "sep" in rule:
                return [rule["cls"][0], None, rule["sep"][0]]
        return [None]

    def _check_unigrams(self) -> None:
        spec = self.spec
        rules = text_rules(spec)
        kinds = {rule["type"] for rule in rules}
        for rule in rules:
            if rule["type"] == "Replace":
                if rule["pattern"] != {"Regex": " {2,}"}:
                    raise self._refusal(f"a Replace step for {rule['pattern']}")
            elif rule["type"] not in ("Precompiled", "Strip", "WhitespaceSplit", "Metaspace"):
                raise self._refusal(f"a {rule['type']} step")
            elif rule.get("add_prefix_space") is False or rule.get("prepend_scheme") == "never":
                raise self._refusal("add_prefix_space to false")
        if "Metaspace" not in kinds or kinds.isdisjoint({"Replace", "WhitespaceSplit"}):
            raise self._refusal("a pre_tokenizer that keeps runs of spaces")
        if spec["model"].get("byte_fallback"):
            raise self._refusal("byte_fallback")


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _casing(normalizer: dict[str, Any]) -> tuple[bool, bool]:
    """Whether BERT's normalizer lowers the case, and whether it strips accents."""
    lowercase, strip = bool(normalizer.get("lowercase")), normalizer.get("strip_accents")
    return lowercase, lowercase if strip is None else bool(strip)
