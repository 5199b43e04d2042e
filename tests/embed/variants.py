"""Small random encoders, each with one setting changed. tests/reference/generate.py runs them too."""

import json
import string

import numpy as np

from tests import checkpoints

WIDTH, POSITIONS = 32, 160
TEXTS = [
    "The Ferry leaves at six, Zoë.",
    "COVID-19 and covid-19, anticovid-19s; the ferryboat [E1] tea [E1]x",
    "渡轮 ferry\fleaves \x0b" + "3f" * 64,
    "tea at six " * 4 + "the ferry leaves",
]
QUERY = "When leaves the Ferry?"
_SPECIAL = {"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3, "<mask>": 4}
_WORDS = ["the", "ferry", "leaves", "at", "six", "tea", "and"]
_LETTERS = string.ascii_letters + string.digits + "ë渡轮"
_FIRST_ADDED = 300
_ST = "sentence_transformers.models."
_MODULES = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
CONFIG, TOKENIZER, OPTIONS = "config.json", "tokenizer.json", "tokenizer_config.json"
MODULE, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
GENERIC = {OPTIONS: {"tokenizer_class": "PreTrainedTokenizerFast"}}
PROMPTS = {"prompts": {"query": "tea: ", "passage": "[SEP] six ", "title": "at "}}


def modules(count):
    listed = enumerate(_MODULES[:count])
    return [{"idx": i, "name": str(i), "path": p, "type": _ST + kind} for i, (p, kind) in listed]


def token(number, content, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
    return {"id": number, "content": content, "normalized": True} | off | flags


def added(*tokens):
    """As `add_tokens` and `save_pretrained` leave them."""
    return {TOKENIZER: {"added_tokens": list(tokens)}}


def bert_normalizer(**changes):
    usual = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    return {"type": "BertNormalizer", "lowercase": True} | usual | changes


_COVID, _MARK = token(300, "covid-19"), token(301, "[E1]", special=True, normalized=False)
_CASED = {TOKENIZER: {"normalizer": bert_normalizer(lowercase=False)}}
EMBEDDERS = {
    "plain": ("bert", {}),
    "added tokens": ("bert", added(_COVID, _MARK)),
    "an added token with its case": ("bert", added(token(300, "COVID-19", normalized=False))),
    "an added single word": ("bert", added(token(300, "covid-19", single_word=True))),
    "an added token that is a word already": ("bert", added(token(6, "ferry"))),
    "added_tokens.json": ("bert", {TOKENIZER: None, "added_tokens.json": {"covid-19": 300}}),
    "split_special_tokens": (
        "bert",
        added(_COVID, _MARK) | {OPTIONS: {"split_special_tokens": True}},
    ),
    "lower case in the options": ("bert", _CASED | {OPTIONS: {"do_lower_case": True}}),
    "lower case in the module": (
        "bert",
        {OPTIONS: {"do_lower_case": False}, MODULE: {"do_lower_case": True}},
    ),
    "case in the options": ("bert", {OPTIONS: {"do_lower_case": False}}),
    "case in the module's arguments": (
        "bert",
        {MODULE: {"tokenizer_args": {"do_lower_case": False}}},
    ),
    "case in a generic tokenizer": (
        "bert",
        _CASED | {OPTIONS: GENERIC[OPTIONS] | {"do_lower_case": True}},
    ),
    "accents": ("bert", {OPTIONS: {"strip_accents": False}}),
    "Chinese words": ("bert", {OPTIONS: {"tokenize_chinese_chars": False}}),
    "another first token": ("bert", {OPTIONS: {"cls_token": "[MASK]"}}),
    "max_seq_length": ("bert", {MODULE: {"max_seq_length": 12}}),
    "max_seq_length in an older file": (
        "bert",
        {MODULE: None, "sentence_roberta_config.json": {"max_seq_length": 12}},
    ),
    "model_max_length": ("bert", {OPTIONS: {"model_max_length": 12}}),
    "max_seq_length over model_max_length": (
        "bert",
        {MODULE: {"max_seq_length": 14}, OPTIONS: {"model_max_length": 12}},
    ),
    "truncation_side": ("bert", {OPTIONS: {"model_max_length": 12, "truncation_side": "left"}}),
    "pooling_mode in a list": ("bert", {POOLING: {"pooling_mode": ["cls"]}}),
    "dot product": ("bert", {"modules.json": modules(2), MODEL: {"similarity_fn_name": "dot"}}),
    "distance": ("bert", {"modules.json": modules(2), MODEL: {"similarity_fn_name": "euclidean"}}),
    "dot product and Normalize": ("bert", {MODEL: {"similarity_fn_name": "dot"}}),
    "prompts": ("bert", {MODEL: PROMPTS | {"default_prompt_name": "title"}}),
    "prompts that are not pooled": ("bert", {MODEL: PROMPTS, POOLING: {"include_prompt": False}}),
    "byte pairs": ("roberta", {}),
    "byte pairs behind a space": ("roberta", {OPTIONS: {"add_prefix_space": True}}),
    "byte pairs and added tokens": (
        "roberta",
        added(_COVID | {"lstrip": True}, _MARK | {"rstrip": True}),
    ),
    "unigrams": ("xlm-roberta", {}),
    "unigrams and added tokens": ("xlm-roberta", added(_COVID, _MARK)),
    "unigrams in lower case": ("xlm-roberta", added(_COVID) | {MODULE: {"do_lower_case": True}}),
    "a causal decoder": ("qwen3", {}),
    "is_causal": ("qwen3", {CONFIG: {"is_causal": False}, MODULE: {"max_seq_length": 40}}),
}
_IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
RERANKERS = {
    "plain": {CONFIG: _IDENTITY},
    "a sigmoid": {
        CONFIG: {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}
    },
    "no token types": {
        CONFIG: _IDENTITY,
        OPTIONS: {"model_input_names": ["input_ids", "attention_mask"]},
    },
    "a generic tokenizer": {CONFIG: _IDENTITY} | GENERIC,
    "a limit": {CONFIG: _IDENTITY, OPTIONS: {"model_max_length": 24}},
    "truncation_side": {
        CONFIG: _IDENTITY,
        OPTIONS: {"model_max_length": 24, "truncation_side": "left"},
    },
}


def word_pieces():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*special, *_WORDS, *_LETTERS, *string.punctuation, *(f"##{c}" for c in _LETTERS)]
    pieces += [f"[unused{i}]" for i in range(_FIRST_ADDED - len(pieces))]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    return {
        "model": model | {"max_input_chars_per_word": 100, "vocab": _numbered(pieces)},
        "normalizer": bert_normalizer(),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "added_tokens": _special_tokens(special),
    }


def _byte_pairs():
    alphabet = [chr(i) for i in (*range(33, 127), *range(161, 173), *range(174, 324))]
    merges = ["h e", "Ġ t", "Ġt he", "e a", "Ġ T", "3 f"]
    pieces = [*_SPECIAL, *alphabet, *(pair.replace(" ", "") for pair in merges)]
    pieces += [f"madeupword{i}" for i in range(_FIRST_ADDED - len(pieces))]
    return _roberta_frame() | {
        "model": {"type": "BPE", "vocab": _numbered(pieces), "merges": merges},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
    }


def _unigrams():
    pieces = [*_SPECIAL, *(f"▁{word}" for word in _WORDS), "▁", "3f", *_LETTERS, *",.;-[]"]
    pieces += [f"▁unused{i}" for i in range(_FIRST_ADDED - len(pieces))]
    scored = [[piece, -2 - i / 100] for i, piece in enumerate(pieces)]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    steps = [{"type": "WhitespaceSplit"}, spaces]
    return _roberta_frame() | {
        "model": {"type": "Unigram", "unk_id": 3, "vocab": scored},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }


def _roberta_frame():
    ends = {"cls": ["<s>", 0], "sep": ["</s>", 2], "trim_offsets": True, "add_prefix_space": False}
    return {
        "normalizer": None,
        "post_processor": {"type": "RobertaProcessing"} | ends,
        "added_tokens": _special_tokens(_SPECIAL),
    }


def _special_tokens(texts):
    return [token(i, text, special=True, normalized=False) for i, text in enumerate(texts)]


def _numbered(pieces):
    return {piece: i for i, piece in enumerate(pieces)}


_FAMILIES = {
    "bert": ("Bert", word_pieces),
    "roberta": ("Roberta", _byte_pairs),
    "xlm-roberta": ("XLMRoberta", _unigrams),
}


def _weights(has_head, without):
    size = _FIRST_ADDED + 4
    tables = {"word": size, "position": POSITIONS, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, WIDTH) for name, n in tables.items()}
    layer = "encoder.layer.0."
    dense = ["attention.output", "intermediate", "output"]
    matrices = [f"{layer}attention.self.{name}" for name in ("query", "key", "value")]
    matrices += [f"{layer}{name}.dense" for name in dense] + ["pooler.dense"]
    norms = [f"{name}.LayerNorm" for name in ("embeddings", layer + dense[0], layer + dense[2])]
    shapes |= {f"{name}.weight": (WIDTH, WIDTH) for name in matrices}
    shapes |= {f"{name}.weight": (WIDTH,) for name in norms}
    shapes |= {f"{name}.bias": (WIDTH,) for name in matrices + norms}
    if has_head:
        shapes = {f"bert.{name}": shape for name, shape in shapes.items()}
        shapes |= {"classifier.weight": (1, WIDTH), "classifier.bias": (1,)}
    random = np.random.RandomState(0)
    return {
        name: random.normal(name.endswith("Norm.weight"), 0.25, shape).astype(np.float32)
        for name, shape in shapes.items()
        if name not in without
    }


def make(folder, family, changes, has_head=False, without=()):
    """A file's keys are merged with its `changes`. None leaves the file out."""
    files = {}
    if family == "qwen3":
        checkpoints.make(folder, family)
        files = {name: json.loads((folder / name).read_text()) for name in (CONFIG, OPTIONS)}
        files[OPTIONS] |= GENERIC[OPTIONS] | {"pad_token": "<|end|>"}
    else:
        name, tokenizer = _FAMILIES[family]
        folder.mkdir(parents=True, exist_ok=True)
        checkpoints.write_safetensors(folder / "model.safetensors", _weights(has_head, without))
        files[TOKENIZER] = {"version": "1.0"} | tokenizer()
        files[OPTIONS] = {"tokenizer_class": f"{name}Tokenizer"}
        if family == "bert":
            files[OPTIONS]["pad_token"] = "[PAD]"
            (folder / "vocab.txt").write_bytes(
                "\n".join(files[TOKENIZER]["model"]["vocab"]).encode()
            )
        files[CONFIG] = {
            "architectures": [name + ("ForSequenceClassification" if has_head else "Model")],
            "model_type": family,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "max_position_embeddings": POSITIONS,
            "vocab_size": _FIRST_ADDED + 4,
            "pad_token_id": int(family != "bert"),
        } | ({"id2label": {"0": "LABEL_0"}} if has_head else {})
    if not has_head:
        width = files[CONFIG]["hidden_size"]
        pooling = {"word_embedding_dimension": width, "pooling_mode_mean_tokens": True}
        files |= {"modules.json": modules(3), POOLING: pooling, MODULE: {}}
    for name, keys in changes.items():
        if name == TOKENIZER and keys and "added_tokens" in keys:
            keys = keys | {"added_tokens": files[name]["added_tokens"] + keys["added_tokens"]}
        files[name] = files.get(name, {}) | keys if isinstance(keys, dict) else keys
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
    return folder
